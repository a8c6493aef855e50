"""The all-gather of weights in FP8, on the extension hooks of FSDP2."""
