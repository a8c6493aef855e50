"""A feature is a function from its settings to rules. `registry.py` gives each its name in configs."""
