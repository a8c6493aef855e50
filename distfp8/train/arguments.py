"""Turns `[CONFIG] [key=value ...]` into a typed Config."""

import contextlib
import dataclasses
import operator
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from distfp8.config_files import ConfigError, did_you_mean, load_yaml, locate, parse_yaml
from distfp8.train.config import Config

_OVERRIDE = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


KEYS: dict[str, Any] = dict(_leaves(Config))
_SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}


class _Expected(Exception):
    """Holds what a key wanted in place of the value that it got."""


def _number(value: Any, kind: type) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            # Digits go straight to int: a float would round a large seed.
            value = int(value) if value.isdigit() else float(value)
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise _Expected("a whole number" if kind is int else "a finite number")
    if kind is int and value != int(value):
        raise _Expected("a whole number")
    return kind(value)


def _path(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise _Expected("a path or none")
    if value is None or value.lower() in ("", "none", "null"):
        return None
    return os.path.expanduser(value)


def _convert(value: Any, kind: Any) -> Any:
    """Values from the command line are text, so each key reads text in its own way."""
    if get_origin(kind) is Annotated:
        base, bounds = get_args(kind)
        number = _number(value, base)
        if not bounds.low <= number < bounds.high:
            raise _Expected(bounds.words)
        return number
    if get_origin(kind) is Literal:
        word = str(value).lower()
        if word not in get_args(kind):
            raise _Expected(f"one of {', '.join(get_args(kind))}")
        return word
    if kind in (bool, bool | None):
        if kind is not bool and (value is None or str(value).lower() == "auto"):
            return None
        if str(value).lower() not in _BOOLEANS:
            raise _Expected("true or false" if kind is bool else "true, false or auto")
        return _BOOLEANS[str(value).lower()]
    if get_origin(kind) is tuple:
        if isinstance(value, list):
            if not all(isinstance(item, str) for item in value):
                raise _Expected("a path or a list of paths")
            return tuple(map(os.path.expanduser, value))
        path = _path(value)
        return (path,) if path else ()
    return _path(value)


def _typed(key: str, value: Any, place: str = "") -> Any:
    if key in _SECTIONS:
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise ConfigError(f"{place}{key} is a section, not a value; its keys are {inside}")
    if key not in KEYS:
        same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f"did you mean {same_name[0]!r}?" if len(same_name) == 1 else did_you_mean(key, KEYS)
        raise ConfigError(f"{place}unknown key {key!r}; {hint}")
    try:
        return _convert(value, KEYS[key])
    except _Expected as expected:
        raise ConfigError(f"{place}{key} must be {expected}, not {value!r}") from None


def _read_mapping(mapping: Mapping[Any, Any], prefix: str, settings: dict[str, Any]) -> None:
    for name, value in mapping.items():
        key, place = f"{prefix}{name}", locate(mapping, name)
        if key in _SECTIONS and isinstance(value, dict | None):
            _read_mapping(value or {}, f"{key}.", settings)
        elif key in settings:
            raise ConfigError(f"{place}{key} is given twice")
        elif key not in KEYS and not prefix and isinstance(value, dict):
            raise ConfigError(f"{place}unknown section {key!r}; {did_you_mean(key, sorted(_SECTIONS))}")
        else:
            settings[key] = _typed(key, value, place)


def read_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """The dotted keys that the user set, with checked values. A later one replaces an earlier one."""
    settings: dict[str, Any] = {}
    if arguments and (os.path.isfile(arguments[0]) or not _OVERRIDE.fullmatch(arguments[0])):
        _read_mapping(load_yaml(arguments[0]), "", settings)
        arguments = arguments[1:]
    for argument in arguments:
        match = _OVERRIDE.fullmatch(argument)
        if not match:
            raise ConfigError(f"expected key=value, not {argument!r} (a config file must come first)")
        key, value = match.groups()
        if get_origin(KEYS.get(key)) is tuple and value.startswith("[") and value.endswith("]"):
            value = parse_yaml(value, key)
        settings[key] = _typed(key, value)
    return settings


def build_config(settings: Mapping[str, Any]) -> Config:
    config = Config()
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section:
            name, value = section, dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{name: value})
    return config


def settings_of(config: Config) -> dict[str, Any]:
    """Every dotted key with its value."""
    return {key: operator.attrgetter(key)(config) for key in KEYS}


def parse_config(arguments: Sequence[str]) -> Config:
    return build_config(read_settings(arguments))
