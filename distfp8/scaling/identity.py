"""What a layer is called and how it is laid out: all that its scales and the debugger know of it."""

import functools
import itertools
import warnings
from dataclasses import dataclass, field
from typing import ClassVar

from distfp8.parallel.layout import Experts, Layout

_serials, _unnamed = itertools.count(), itertools.count(1)


def next_default_name() -> str:
    return f"Layer_{next(_unnamed)}"


@dataclass(eq=False)
class LayerIdentity:
    any_was_built: ClassVar[bool] = False

    given_name: str | None
    in_features: int
    out_features: int
    layout: Layout
    experts: Experts | None = None
    is_copy: bool = False
    serial: int = field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        self.default_name = None if self.given_name else next_default_name()
        self._notices: set[str] = set()
        # A user's quantizers may have state, so a layer asks a recipe for them only once.
        self.own_plan = functools.lru_cache(maxsize=8)(lambda recipe, name: recipe.plan(name))
        LayerIdentity.any_was_built = True

    def notify(self, text: str) -> None:
        """Warns once a layer. Python then shows a text that names no layer once in all."""
        if text not in self._notices:
            self._notices.add(text)
            warnings.warn(text, stacklevel=1)

    @property
    def name(self) -> str:
        return self.given_name or self.default_name or "Linear"

    @property
    def matrices(self) -> int:
        """How many weights it has, each with scales of its own."""
        return 1 if self.experts is None else self.experts.local

    def description(self) -> str:
        """The same on every rank that built this layer. The serial need not be."""
        name = repr(self.given_name) if self.given_name else "Linear"
        mode = f", {self.layout.mode}" if self.layout.mode else ""
        if self.experts is not None:
            mode += f", {self.experts.ep_size} x {self.experts.local} experts"
        return f"{name}({self.in_features}, {self.out_features}{mode})"
