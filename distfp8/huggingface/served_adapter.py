"""Tells a PEFT adapter's tensors from its base model's, and stores them as PEFT does."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor

from distfp8.persistence.errors import CheckpointError
from distfp8.persistence.inventory import unwrapped_name

# The names under which PEFT's layers keep the module that they wrap.
_BASES = ("base_layer", "original_module")


class Adapter:
    """The active one of `model`, which may have none."""

    def __init__(self, model: Any) -> None:
        layers = {
            unwrapped_name(model, path): module
            for path, module in model.named_modules()
            if hasattr(module, "adapter_layer_names")
        }
        self._model, self._has_layers = model, bool(layers)
        self._prefixes = tuple(
            f"{path}.{part}."
            for path, layer in layers.items()
            for part in (*layer.adapter_layer_names, *layer.other_param_names)
        )
        if not layers:
            return
        active = sorted({name for layer in layers.values() for name in layer.active_adapters})
        if len(active) != 1:
            raise CheckpointError(f"an export holds one adapter, but {len(active)} are active")
        self._name, self._config = active[0], model.peft_config[active[0]]
        if self._config.peft_type != "LORA" or self._config.trainable_token_indices is not None:
            raise CheckpointError("an export holds only LoRA adapters, without trainable_token_indices")
        if any(getattr(layer, "merged", False) or layer.disable_adapters for layer in layers.values()):
            raise CheckpointError("the adapter is merged or disabled: undo that, or unload it")

    def owns(self, name: str) -> bool:
        return f"{name}.".startswith(self._prefixes)

    def base_name(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _BASES) if self._has_layers else name

    def save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        from peft import get_peft_model_state_dict
        from safetensors.torch import save_file

        state = get_peft_model_state_dict(self._model, tensors, self._name, save_embedding_layers=False)
        if len(state) != sum(self._name in name.split(".") for name in tensors):
            raise CheckpointError(f"peft does not find all tensors of the adapter {self._name!r}")
        state = {
            f"base_model.model.{key}": each.to("cpu", copy=True).contiguous() for key, each in state.items()
        }
        save_file(state, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        config = copy.copy(self._config)
        # The base is this folder, wherever it is moved, and not the model that training started from.
        config.base_model_name_or_path, config.inference_mode = None, True
        config.save_pretrained(str(folder))
