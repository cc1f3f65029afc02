"""Adapters for river and scikit-learn classifiers."""
