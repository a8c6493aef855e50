"""Turns `[CONFIG] [key=value ...]` into a typed Config."""

import dataclasses
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml

from distfp8.config_files import (
    ConfigError,
    did_you_mean,
    load_yaml,
    locate,
    parse_yaml,
    read_flag,
    read_number,
)
from distfp8.train.config.schema import Config

_OVERRIDE = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_MAPPING = dict[str, Any] | None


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
    number = read_number(value)
    if number is None or (kind is int and number != int(number)):
        plainly = " in plain digits" if isinstance(value, str) and re.fullmatch(r"[\d.,:]+", value) else ""
        raise _Expected(("a whole number" if kind is int else "a finite number") + plainly)
    return kind(number)


def _path(value: Any) -> str | None:
    # An empty value is more often a shell variable that was not set than a choice.
    if not isinstance(value, str | None) or value == "" or "\0" in (value or ""):
        raise _Expected(
            "a path or none" if isinstance(value, str | list | dict) else "a path in quotes, or none"
        )
    if value is None or value.lower() in ("none", "null"):
        return None
    return os.path.expanduser(value)


def _paths(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        if value is None:
            raise _Expected("a path, a list of paths or none")
        return tuple(filter(None, [_path(value)]))
    if not all(isinstance(item, str) and item and "\0" not in item for item in value):
        raise _Expected("a path or a list of paths")
    return tuple(map(os.path.expanduser, value))


def _mapping(value: Any) -> dict[str, Any] | None:
    if value is None or str(value).lower() in ("none", "null"):
        return None
    if not isinstance(value, dict):
        raise _Expected("a mapping, as in {rope_type: linear, factor: 2}, or none")
    # Sorted, because the ranks compare settings as text.
    return {str(key): value[key] for key in sorted(value, key=str)}


def _convert(value: Any, kind: Any) -> Any:
    """Values from the command line are text, so each key reads text in its own way."""
    if get_origin(kind) is Annotated:
        base, bounds = get_args(kind)
        number = _number(value, base)
        if not bounds.low <= number < bounds.high:
            raise _Expected(bounds.words)
        return number
    if get_origin(kind) is Literal:
        word = "" if value is None else str(value).strip().lower()
        if word not in get_args(kind):
            raise _Expected(f"one of {', '.join(get_args(kind))}")
        return word
    if kind in (bool, bool | None):
        if kind is not bool and (value is None or str(value).strip().lower() == "auto"):
            return None
        if (flag := read_flag(value)) is None:
            raise _Expected("true or false" if kind is bool else "true, false or auto")
        return flag
    if kind == _MAPPING:
        return _mapping(value)
    return _paths(value) if get_origin(kind) is tuple else _path(value)


def _typed(key: str, value: Any, place: str = "") -> Any:
    if key in _SECTIONS:
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise ConfigError(f"{place}{key} is a section, not a value; its keys are {inside}")
    if key not in KEYS:
        same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f"did you mean {same_name[0]!r}?" if len(same_name) == 1 else did_you_mean(key, KEYS)
        raise ConfigError(f"{place}unknown key {key!r}; {hint}")
    if key == "debug.config" and str(value).lower() == "default":
        return "default"
    if key == "data.text_field" and (value == "" or not isinstance(value, str | None)):
        raise ConfigError(f"{place}{key} must be a field's name or none, not {value!r}")
    try:
        return _convert(value, KEYS[key])
    except _Expected as expected:
        given = "empty" if value in (None, "") else repr(value)
        raise ConfigError(f"{place}{key} must be {expected}, not {given}") from None


def _read_mapping(mapping: Mapping[Any, Any], prefix: str, settings: dict[str, Any]) -> None:
    for name, value in mapping.items():
        key, place = f"{prefix}{name}", locate(mapping, name)
        if key in _SECTIONS and isinstance(value, dict | None):
            _read_mapping(value or {}, f"{key}.", settings)
        elif key in settings:
            raise ConfigError(f"{place}{key} is given twice")
        elif key not in KEYS and not prefix and name in getattr(mapping, "templates", ()):
            continue  # It is only there to be aliased.
        elif key not in KEYS and not prefix and isinstance(value, dict):
            raise ConfigError(f"{place}unknown section {key!r}; {did_you_mean(key, sorted(_SECTIONS))}")
        else:
            settings[key] = _typed(key, value, place)


def read_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """The dotted keys that the user set, with checked values. A later one replaces an earlier one."""
    settings: dict[str, Any] = {}
    if arguments and (os.path.isfile(arguments[0]) or not _OVERRIDE.fullmatch(arguments[0])):
        _read_mapping(load_yaml(arguments[0]), "", settings)
        if not settings:
            raise ConfigError(f"{arguments[0]} sets nothing; leave it out to train with the defaults")
        arguments = arguments[1:]
    for argument in arguments:
        match = _OVERRIDE.fullmatch(argument)
        if not match:
            raise ConfigError(f"expected key=value, not {argument!r} (a config file must come first)")
        key, value = match.groups()
        is_list = get_origin(KEYS.get(key)) is tuple and value.startswith("[") and value.endswith("]")
        if is_list or (KEYS.get(key) == _MAPPING and value.startswith("{")):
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


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """PyYAML leaves some text bare that we would read as a number or refuse, such as 1e3."""
        is_word = re.fullmatch(r"[a-z_/][a-z0-9_./-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(value: Any, one_line: bool = False) -> str:
    """Text that `parse_yaml` reads back, whatever a path in it is called."""
    return yaml.dump(
        value,
        Dumper=_Dumper,
        default_flow_style=one_line,
        width=math.inf,
        allow_unicode=True,
        sort_keys=False,
    )


def spelled(key: str, value: Any) -> str:
    """A checked value as it is written after `key=`."""
    if isinstance(value, tuple | dict):
        return as_yaml(value, one_line=True).strip()
    if value is None:
        return "auto" if KEYS[key] == bool | None else "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_config(arguments: Sequence[str]) -> Config:
    return build_config(read_settings(arguments))
