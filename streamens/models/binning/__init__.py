"""A window of recent rows, with quantile bins and category statistics that follow the stream."""
