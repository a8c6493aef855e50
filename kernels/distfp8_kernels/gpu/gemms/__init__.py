"""FP8 GEMMs, by cuBLAS or by our own kernel."""
