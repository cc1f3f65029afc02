"""Rolling gradient boosting over a window of binned rows."""
