"""A source for CSV, JSON Lines, ARFF, Parquet and recordings, and a JSON Lines sink."""
