"""Ensembles that fit members to chunks of rows."""
