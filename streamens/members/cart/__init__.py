"""The batch decision tree (CART)."""
