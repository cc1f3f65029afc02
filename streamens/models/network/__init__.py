"""A neural network with one hidden layer, as an expert of the default model."""
