"""Checks that ranks run the same config at the same step. Else their collectives would not match."""

import functools
from collections.abc import Iterator, Mapping

from distfp8.checks.compare import differences
from distfp8.checks.store import store_all_reduce
from distfp8.config_files import ConfigError, read_flag, read_number

# Settings by their dotted paths, spelled in one way.
Description = dict[str, str]

_FAILURE = "(failure)"
_CASE_MATTERS = ("exact_layer_names", "layer_name_regex_pattern")
_SHOWN_DIFFERENCES = 3


def _spelled(value: object, path: str) -> str:
    if not isinstance(value, str | int | float | None):
        # A dict may give a feature any object, whose repr may hold an address.
        return f"a {type(value).__name__}"
    if path.endswith(_CASE_MATTERS):
        return str(value)
    if (flag := read_flag(value)) is not None:
        return str(flag).lower()
    if (number := read_number(value)) is not None:
        return str(int(number) if number == int(number) else number)
    return str(value).lower()


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    entries = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, Mapping):
        for key, inner in value.items() if read_flag(value.get("enabled")) is not False else ():
            yield from _leaves(inner, f"{path}.{key}")
    elif any(isinstance(entry, Mapping | list | tuple) for entry in entries):
        for index, entry in enumerate(entries):
            yield from _leaves(entry, f"{path}[{index}]")
    else:
        yield path, ", ".join(_spelled(entry, path) for entry in entries) or "[]"


def describe(document: Mapping[str, object]) -> Description:
    """What is enabled in a valid config."""
    sections = {name: dict(_leaves(content, str(name))) for name, content in document.items()}
    leaves = {path: value for section in sections.values() for path, value in section.items()}
    return leaves | {"the order of sections": ", ".join(str(name) for name in sections if sections[name])}


def _problem(ranks: list[int], descriptions: list[Description]) -> str:
    for rank, description in zip(ranks, descriptions, strict=True):
        if _FAILURE in description:
            return f"rank {rank} could not start the debugger: {description[_FAILURE]}"
    found = differences(ranks, descriptions, absent="not set")
    hidden = len(found) - _SHOWN_DIFFERENCES
    shown = ", ".join(found[:_SHOWN_DIFFERENCES]) + (f", and {hidden} more" if hidden > 0 else "")
    return shown and f"all ranks need the same debug config and step, but they differ in {shown}"


def _compare(description: Description, where: str, ranks: list[int]) -> str:
    if len(ranks) == 1:
        return ""
    return store_all_reduce(description, functools.partial(_problem, ranks), where, ranks)


def check_agreement(description: Description, step: int, where: str, ranks: list[int]) -> None:
    """All of `ranks` call this, and all raise if any differs."""
    if problem := _compare({"the training step": str(step), **description}, where, ranks):
        raise ConfigError(problem)


def report_failure(error: Exception, where: str, ranks: list[int]) -> None:
    """In place of `check_agreement`, on a rank that is about to raise `error`."""
    _compare({_FAILURE: str(error)}, where, ranks)
