"""distfp8 with Hugging Face's packages. Each file is loaded when it is needed, and imports only its own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distfp8.huggingface.accelerator import attach_to_accelerator
    from distfp8.huggingface.callback import Fp8Callback

__all__ = ["Fp8Callback", "attach_to_accelerator"]
_FILES = {"Fp8Callback": "callback", "attach_to_accelerator": "accelerator"}


def __getattr__(name: str) -> Any:
    if name in _FILES:
        return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
