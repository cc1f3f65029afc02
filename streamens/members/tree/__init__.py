"""The incremental decision tree."""
