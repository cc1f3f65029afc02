"""Writing, recovery and retention of a shard's snapshots. `Worker.commit` defines the order."""
