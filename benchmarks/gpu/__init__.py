"""The measurements of gpu_check.py. Each module's `measure` yields rows."""
