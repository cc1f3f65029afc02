"""Tables, the feature schema, and the blocks that kernels process."""
