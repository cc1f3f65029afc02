"""Quality metrics, drift detection and bootstrap error estimates."""
