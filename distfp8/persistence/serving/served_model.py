"""What an export asks about a model's keys and config. `distfp8.huggingface` answers for transformers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from distfp8.nn.grouped_linear import GroupedLinear
from distfp8.persistence.inventory import Inventory


class ServedModel:
    """Any module. Its tensors keep their names, but for those of a `GroupedLinear`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.config: dict[str, Any] = {}
        self.notes = ["The model is not one of transformers: the keys are its own, and it has no config."]
        # Of all ranks. An export fills it in from `grouped_names`.
        self.grouped: set[str] = set()

    def grouped_names(self, inventory: Inventory) -> set[str]:
        layers = (module for module in self.model.modules() if isinstance(module, GroupedLinear))
        parameters = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
        return {name for name, held in inventory.tensors.items() if held.owner in parameters}

    def groups(self, blanks: dict[str, Tensor]) -> list[list[str]]:
        """The tensors to store. `stored` takes one group at a time."""
        return [[name] for name in blanks]

    def stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under the keys, and in the shapes, that they have in the files. They may be on the meta device."""
        ((name, tensor),) = tensors.items()
        if name not in self.grouped or not (found := re.fullmatch(r"(.*?)(weight|bias)(\d*)", name)):
            return tensors
        path, kind, index = found.groups()
        # experts.down_proj.weight3 becomes experts.3.down_proj.weight.
        split = path.rfind("experts.") + len("experts.") if "experts." in path else len(path)
        experts = {int(index): tensor} if index else dict(enumerate(tensor))
        return {f"{path[:split]}{number}.{path[split:]}{kind}": each for number, each in experts.items()}

    def obstacle(self, name: str) -> str:
        """Why loaders cannot take this weight in FP8, or ""."""
        return ""

    def kept_modules(self, fp8_names: Collection[str]) -> list[str]:
        """Names for the list of modules in high precision, besides those that the stored keys give."""
        return []

    def adapter_names(self, names: Collection[str]) -> list[str]:
        """The tensors that are in no group, and go to `add_adapter`."""
        return []

    def add_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        raise TypeError("only a model of transformers has an adapter")

    def add_files(self, folder: Path) -> None:
        """Files other than the weights and config.json."""
