"""Bootstrap estimates of a classifier's error."""
