"""Ensembles whose members learn every row."""
