"""`ops.Sequential`."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn

from distfp8.ops import fuser
from distfp8.ops.fusions import FusedOperation
from distfp8.ops.operation import check_extra_inputs


def _checked(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Sequential holds modules, not {type(module).__name__}")
    return module


class Sequential(nn.Module):
    """Runs ops and ordinary modules in turn, and fuses known runs of ops. A dict gives them names.

    Extra inputs are handed out, and extra outputs returned, in the order of the ops.
    """

    # Not an nn.Sequential, whose edits overwrite or lose modules unless all are numbered from 0.
    _modules: dict[str, nn.Module]  # type: ignore[assignment]

    def __init__(self, *args: nn.Module | Mapping[str, nn.Module]) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, _checked(module))
        else:
            self.extend(map(_checked, args))

    @property
    def num_extra_inputs(self) -> int:
        return sum([getattr(module, "num_extra_inputs", 0) for module in self._modules.values()])

    @property
    def num_extra_outputs(self) -> int:
        return sum([getattr(module, "num_extra_outputs", 0) for module in self._modules.values()])

    def forward(self, input: Any, *extra_inputs: Tensor) -> Any:
        check_extra_inputs(self, len(extra_inputs))
        return fuser.run(self._modules.values(), input, extra_inputs)

    def fusions(self) -> list[FusedOperation]:
        """The fusions that a call applies, as things stand. Each prints as the ops that it replaces."""
        return [step for step in fuser.plan(self) if isinstance(step, FusedOperation)]

    def backward_dw(self) -> None:
        """Of every module in it that has a wgrad to delay."""
        for module in reversed(list(self)):
            if (backward_dw := getattr(module, "backward_dw", None)) is not None:
                backward_dw()

    def _key(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for a Sequential of {len(self)} modules")
        return list(self._modules)[index]

    def _renumber(self, items: list[tuple[str, nn.Module]]) -> None:
        """Names stay, and numbers follow positions."""
        self._modules.clear()
        for position, (key, module) in enumerate(items):
            self._modules[str(position) if key.isdigit() else key] = module

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else self._modules[self._key(index)]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self._modules[self._key(index)] = _checked(module)

    def __delitem__(self, index: int | slice) -> None:
        gone = list(self._modules)[index] if isinstance(index, slice) else [self._key(index)]
        self._renumber([item for item in self._modules.items() if item[0] not in gone])

    def append(self, module: nn.Module) -> Self:
        number = max([len(self), *(int(key) + 1 for key in self._modules if key.isdigit())])
        self.add_module(str(number), _checked(module))
        return self

    def extend(self, modules: Iterable[nn.Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: nn.Module) -> Self:
        items = list(self._modules.items())
        items.insert(index, ("0", _checked(module)))
        self._renumber(items)
        return self

    def pop(self, index: int | slice = -1) -> Any:
        popped = self[index]
        del self[index]
        return popped

    def __add__(self, modules: Iterable[nn.Module]) -> "Sequential":
        return Sequential(self._modules).extend(modules)

    def __iadd__(self, modules: Iterable[nn.Module]) -> Self:
        return self.extend(modules)
