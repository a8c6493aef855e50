"""The experts of `transformers` in FP8. `convert` loads this only for a model that has some."""
