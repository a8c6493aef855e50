"""Typed access to one mapping of a debug config, with errors that name the file and line."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from distfp8.config_files import ConfigError, did_you_mean, locate, printable, read_flag, read_number


class Settings:
    """A mapping, or several of which the later override the earlier. `path` says where in the config."""

    def __init__(self, path: str, *layers: Mapping[Any, Any]) -> None:
        self.path, self.layers = path, layers
        self.values = {key: value for layer in layers for key, value in layer.items()}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def where(self, key: object = None) -> str:
        holder = next((layer for layer in reversed(self.layers) if key in layer), self.layers[-1])
        return printable(f"{locate(holder, key)}{self.path}")

    def fail(self, key: object, problem: str) -> NoReturn:
        raise ConfigError(f"{self.where(key)}: {problem}")

    def warn(self, key: object, problem: str) -> None:
        warnings.warn(f"{self.where(key)}: {problem}", stacklevel=2)

    def allow_only(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for key in self.values:
            if key not in keys:
                self.fail(key, f"unknown key {key!r}; {did_you_mean(key, keys)}")

    def child(self, key: object, value: object = None) -> "Settings":
        """The mapping under `key`, or `value` if that is an entry of the list under `key`."""
        value = self.values[key] if value is None else value
        if not isinstance(value, Mapping):
            self.fail(key, f"{key} must hold `key: value` lines, not {value!r}")
        return Settings(f"{self.path}.{key}", value)

    def required(self, key: str) -> Any:
        if key not in self.values:
            self.fail(None, f"{key!r} is missing")
        return self.values[key]

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.required(key) if default is None else self.values.get(key, default)
        flag = read_flag(value)
        if flag is None:
            self.fail(key, f"{key} must be true or false, not {value!r}")
        return flag

    def as_integer(self, key: str, value: object, least: int) -> int:
        # A dict may hold NumPy's numbers.
        number = read_number(str(value))
        if number is None or number != int(number) or number < least:
            self.fail(key, f"{key} must be a whole number of at least {least}, not {value!r}")
        return int(number)

    def integer(self, key: str, default: int, least: int) -> int:
        value = self.values.get(key)
        return default if value is None else self.as_integer(key, value, least)

    def entries(self, key: str) -> list[Any]:
        """A list; a single value counts as a list of one."""
        value = self.required(key)
        if value is None:
            self.fail(key, f"{key} has no value; write [] to select nothing")
        return list(value) if isinstance(value, list | tuple) else [value]

    def as_choice(self, key: str, value: object, choices: Iterable[str], noun: str) -> str:
        by_lower_case = {choice.lower(): choice for choice in choices}
        if str(value).lower() not in by_lower_case:
            self.fail(key, f"unknown {noun} {value!r}; {did_you_mean(value, by_lower_case.values())}")
        return by_lower_case[str(value).lower()]
