"""Nearest neighbours over a sliding window."""
