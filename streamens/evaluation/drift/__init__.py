"""Feature drift detection."""
