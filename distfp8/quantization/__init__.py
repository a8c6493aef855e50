"""FP8 tensors, quantizers, plans, delayed-scaling state and `autocast`."""
