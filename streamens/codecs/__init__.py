"""Parsing of JSON and text values, and inference of column types."""
