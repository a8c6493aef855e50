"""The environment variables that are read at every call."""

import os

# `os.environ.get` raises and catches an exception for a variable that is not set, which takes microseconds.
_variables, _CHOICE = os.environ._data, os.environ.encodekey("DISTFP8_BACKEND")  # type: ignore[attr-defined]
_TUNING = os.environ.encodekey("DISTFP8_TUNING")


def backend_variable() -> bytes:
    return _variables.get(_CHOICE, b"")


def tuning_variable() -> bytes | None:
    return _variables.get(_TUNING)
