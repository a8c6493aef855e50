"""The environment variables that are read at every call."""

import functools
import os

from distfp8_kernels._compat import ENVIRONMENT

# Each returns bytes, which are empty if the variable is not set.
backend_variable = functools.partial(ENVIRONMENT.get, os.environ.encodekey("DISTFP8_BACKEND"), b"")
tuning_variable = functools.partial(ENVIRONMENT.get, os.environ.encodekey("DISTFP8_TUNING"), b"")
