"""Class rebalancing around any model."""
