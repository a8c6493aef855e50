import importlib.util

import pytest
import torch

needs_megatron = pytest.mark.skipif(
    not importlib.util.find_spec("megatron") or not hasattr(torch.jit, "script"),
    reason="needs megatron-core, which up to 0.19 imports only on a torch with torch.jit.script",
)
