"""Reads the YAML that users write, and remembers the line that each key came from."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

_MERGE_TAG = "tag:yaml.org,2002:merge"


class ConfigError(ValueError):
    """A config that cannot be used. The message is one line and names the place and the cause."""


class MissingConfigError(ConfigError, FileNotFoundError):
    pass


class FileMapping(dict[Any, Any]):
    """A mapping read from a file."""

    path: str
    line: int
    key_lines: dict[Any, int]


def locate(mapping: object, key: object = None) -> str:
    """The `file:line: ` prefix of a message about `key`; empty if `mapping` is not from a file."""
    if not isinstance(mapping, FileMapping):
        return ""
    return f"{mapping.path}:{mapping.key_lines.get(key, mapping.line)}: "


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    return f"expected one of {', '.join(by_lower_case.values())}"


class _Loader(yaml.SafeLoader):
    path = ""

    def construct_file_mapping(self, node: yaml.MappingNode) -> FileMapping:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        mapping = FileMapping(self.construct_mapping(node, deep=True))
        mapping.path, mapping.line = self.path, node.start_mark.line + 1
        mapping.key_lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        return mapping


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_file_mapping)
# YAML 1.1 reads 3e-4 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parses one document. `origin` names it in messages."""
    try:
        loader = _Loader(text)
        loader.path = origin
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = (error.problem or "not valid YAML").replace("character '\\t'", "a tab (indent with spaces)")
        raise ConfigError(f"{origin}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}") from None


def load_yaml(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Reads a file that holds a mapping. An empty file is an empty mapping."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        kind = MissingConfigError if isinstance(error, FileNotFoundError) else ConfigError
        raise kind(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    document = parse_yaml(content, os.fspath(path))
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{os.fspath(path)}: expected `key: value` lines at the top level")
    return document
