"""One self-contained HTML page, for a replay and for the live service."""
