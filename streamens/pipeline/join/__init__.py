"""The join of rows with their late labels."""
