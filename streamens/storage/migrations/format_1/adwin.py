"""The ADWIN records in format 1 models and checkpoints."""

ADWIN_FIELDS = {
    "mistakes": "error_count",
    "bucket_mistakes": "bucket_error_counts",
    "open_mistakes": "open_error_count",
}
