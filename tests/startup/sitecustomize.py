"""Runs first in each process that the tests start. Garbage collection is a quarter of importing torch."""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)
atexit.register(gc.freeze)
