"""The global random generators."""

import random
from typing import Any

import numpy as np
import torch


def get_states() -> dict[str, Any]:
    """As plain data. Of the GPUs, only the current one is this rank's."""
    states = {"torch": torch.get_rng_state(), "python": random.getstate()}
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        states["numpy"] = numpy_state
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_states(states: dict[str, Any]) -> None:
    setters: dict[str, Any] = {
        "torch": torch.set_rng_state,
        "python": random.setstate,
        "numpy": np.random.set_state,
        "cuda": torch.cuda.set_rng_state,
    }
    for name, state in states.items():
        setters[name](state)
