"""The `layers` of a section: which layer names it applies to."""

import re
from collections.abc import Callable

from distfp8.config_files import did_you_mean
from distfp8.debug.config.settings import Settings

Selector = Callable[[str], bool]

_EXACT, _PATTERN, _NUMBERS = "exact_layer_names", "layer_name_regex_pattern", "layer_numbers"
_TYPES = ("layer_types", "layer_type")
# A whole part of the path, as in "gpt2.h.5", or else any number but that of "fc1".
_PATH_NUMBER, _ANY_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])"), re.compile(r"(?<!fc)(?<!\d)\d+")


def _by_pattern(layers: Settings) -> Selector:
    source = layers.values[_PATTERN]
    if not isinstance(source, str):
        layers.fail(_PATTERN, f"{_PATTERN} must be one string, not {source!r}")
    try:
        pattern = re.compile(source)
    except (re.error, OverflowError, RecursionError) as error:
        layers.fail(_PATTERN, f"{source!r} is not a regular expression: {error}")
    return lambda name: pattern.search(name) is not None


def _names(layers: Settings, key: str) -> list[str]:
    entries = layers.entries(key)
    for entry in entries:
        if type(entry) not in (str, int):
            layers.fail(key, f"{key} takes names, not {entry!r}; put the name in quotes")
        if entry == "":
            layers.fail(key, f"{key} has an empty name")
    return [str(entry) for entry in entries]


def _by_type(layers: Settings, key: str) -> Selector:
    parts = [part.lower() for part in _names(layers, key)]
    return lambda name: any(part == "all" or part in name.lower() for part in parts)


def _by_number(layers: Settings) -> Selector:
    entries, ranges = [str(entry).strip().lower() for entry in layers.entries(_NUMBERS)], []
    for entry in entries:
        bounds = re.fullmatch(r"(\d{1,18})(?:\s*-\s*(\d{1,18}))?", entry)
        if bounds and int(bounds[1]) <= int(bounds[2] or bounds[1]):
            ranges.append(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))
        elif entry != "all":
            layers.fail(_NUMBERS, f"{_NUMBERS} takes numbers, ranges such as '2-5', or all; not {entry!r}")

    def matches(name: str) -> bool:
        number = _PATH_NUMBER.search(name) or _ANY_NUMBER.search(name)
        return "all" in entries or (number is not None and any(int(number[0]) in span for span in ranges))

    return matches


def parse_selector(layers: Settings) -> Selector:
    known = [_EXACT, _PATTERN, *_TYPES, _NUMBERS]
    if not any(key in layers for key in known):
        layers.allow_only(known)
    for unknown in (key for key in layers.values if key not in known):
        layers.warn(unknown, f"the unknown key {unknown!r} has no effect; {did_you_mean(unknown, known)}")
    if not layers.values:
        layers.fail(None, f"no selector is given; {_TYPES[0]}: [all] selects every layer")
    for key in (_EXACT, _PATTERN):
        if key in layers:
            for other in (other for other in known if other in layers and other != key):
                layers.warn(other, f"{other} has no effect beside {key}")
            return frozenset(_names(layers, key)).__contains__ if key == _EXACT else _by_pattern(layers)
    tests = [_by_type(layers, key) for key in _TYPES if key in layers]
    if _NUMBERS in layers:
        tests.append(_by_number(layers))
    return lambda name: all(test(name) for test in tests)
