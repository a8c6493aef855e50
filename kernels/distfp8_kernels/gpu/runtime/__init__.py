"""How kernels are launched, tuned and interpreted."""
