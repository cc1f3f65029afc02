"""Diagnostics for a matrix of member votes."""
