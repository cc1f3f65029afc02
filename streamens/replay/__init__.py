"""Running finite streams through the processor, to see how a model would have done."""
