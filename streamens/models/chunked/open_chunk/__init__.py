"""Learning from the rows that no chunk member has been fitted to yet."""
