"""The long-running service: worker loop, checkpoints, HTTP and metrics."""
