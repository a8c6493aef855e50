"""What an export tells the user."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class ExportReport:
    """`errors` has each rounded weight's |stored - weight| / |weight|, in the Frobenius norm."""

    folder: Path
    format: str
    errors: dict[str, float] = field(default_factory=dict)
    # The weights that are stored in the very bytes that training multiplied by.
    as_trained: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        width = max(map(len, ["Weight", *self.errors]))
        lines = [f"{'Weight':<{width}}  Rounding error"]
        for key, error in self.errors.items():
            lines.append(f"{key:<{width}}  {error:>14.2%}" + "  as trained" * (key in self.as_trained))
        return "\n".join([*lines, f"Wrote {self.folder} as {self.format}.", *self.notes])
