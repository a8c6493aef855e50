"""What an expert is called in the log. It has a name of its own, so that no two records share a key."""

from collections.abc import Mapping
from typing import Any

# The tensor and the statistic of the record that says how many tokens an expert had.
TOKENS, COUNT = "tokens", "count"


def logged_name(layer: str, expert: int | None) -> str:
    return layer if expert is None else f"{layer}.expert_{expert}"


def layer_of(record: Mapping[str, Any]) -> str:
    """The name by which a config selects a record's layer."""
    name: str = record["layer"]
    return name.removesuffix(logged_name("", record["expert"])) if "expert" in record else name
