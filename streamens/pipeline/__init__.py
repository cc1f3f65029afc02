"""The stages from payloads to outputs. They perform no I/O."""
