"""The one linear layer that all modules call. Read `function.py`, then `core.py`."""
