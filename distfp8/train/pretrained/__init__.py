"""Models and tokenizers as transformers stores them, and how their settings and weights map to ours."""
