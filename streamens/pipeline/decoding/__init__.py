"""The first stage: from payloads to validated records."""
