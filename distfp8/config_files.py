"""Reads the YAML that users write, and remembers the line that each key came from."""

import contextlib
import difflib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import yaml

# Both also hold with every alias written out.
MAX_SIZE, MAX_DEPTH = 2**20, 32
# Time goes by keys and values, not by bytes. The longest config that the report suggests has fewer.
MAX_NODES = 2**16
_LONGEST_MESSAGE = 800

_TAG = "tag:yaml.org,2002:"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# PyYAML's own rules are YAML 1.1's, by which 3e-4 is text and 2026-01-31 is no name for a folder.
_PLAIN_VALUES = {
    "null": r"~|null|",
    "bool": "|".join(_FLAGS),
    "int": rf"[-+]?(?:{_DIGITS}|0x[0-9a-f]+|0o[0-7]+|0b[01]+)",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": "<<",
}
_AMBIGUOUS = {
    re.compile(r"[-+]?0[0-9_]+"): "a leading 0 may mean octal",
    re.compile(r"[-+]?[0-9]+(?::[0-9]+)+(?:\.[0-9]*)?"): "it may be a range or a number in base 60",
    re.compile(
        r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+|[-+]?[1-9][0-9]{0,2}\.000"
    ): "it may or may not mean thousands",
}
# Text that was pasted from a page: YAML takes these for part of a word.
_LOOK_ALIKE = re.compile("[\u00a0\u200b\u202f\ufeff]|^[\u2018\u201c\u201e]")


def printable(text: str) -> str:
    """Spells out line breaks, escape codes and direction marks, so that a name cannot pose as more output."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class ConfigError(ValueError):
    """A config that cannot be used. The message is one line and names the place and the cause."""

    def __init__(self, message: str) -> None:
        # The place comes first and the cause last, so what is too long is an echo between them.
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} [...] {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(printable(message))


class MissingConfigError(ConfigError, FileNotFoundError):
    pass


class FileMapping(dict[Any, Any]):
    """A mapping read from a file."""

    path: str
    line: int
    key_lines: dict[Any, int]
    # The keys whose values are used elsewhere through an alias, and may be there only for that.
    templates: set[Any]


def locate(mapping: object, key: object = None) -> str:
    """The `file:line: ` prefix of a message about `key`; empty if `mapping` is not from a file."""
    if not isinstance(mapping, FileMapping):
        return ""
    return f"{mapping.path}:{mapping.key_lines.get(key, mapping.line)}: "


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word)[:_LONGEST_MESSAGE].lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    return f"expected one of {', '.join(by_lower_case.values())}"


def read_flag(value: object) -> bool | None:
    """True or false, however it is spelled or quoted. None for anything else."""
    return _FLAGS.get(str(value).strip().lower())


def read_number(value: object) -> int | float | None:
    """A finite number, quoted or not. None for anything else, and for text that has two readings."""
    if isinstance(value, str) and not _ambiguity(value.strip()):
        with contextlib.suppress(ValueError):
            # Digits go straight to int: a float would round a large seed.
            value = int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) <= sys.float_info.max else None


def _ambiguity(text: str) -> str | None:
    return next((reason for pattern, reason in _AMBIGUOUS.items() if pattern.fullmatch(text)), None)


def _refuse(mark: Any, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_unquoted(node: yaml.ScalarNode) -> None:
    if reason := _ambiguity(node.value):
        advice = "Write a plain number or a list, or put text in quotes"
        _refuse(node.start_mark, f"{node.value} is ambiguous: {reason}. {advice}")
    if found := _LOOK_ALIKE.search(node.value):
        name = unicodedata.name(found[0]).lower()
        _refuse(node.start_mark, f"found a {name}; type a plain space or quote, or put the text in quotes")


class _Extent(NamedTuple):
    """Of a node with its aliases written out. A value's size is its characters and one more."""

    size: int
    depth: int


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self.origin = origin
        self._extents: dict[yaml.Node, _Extent] = {}
        self._aliased: set[yaml.Node] = set()
        self._size = self._depth = self._nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Checks each node as it is read, so that nothing beyond a limit is ever built."""
        event, size_before = self.peek_event(), self._size
        self._depth, self._nodes = self._depth + 1, self._nodes + 1
        self._check_limits(event, self._depth)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                _refuse(event.start_mark, f"*{event.anchor} stands inside its own anchor")
            self._size += self._extents[node].size
            self._aliased.add(node)
        else:
            self._size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            below = max((self._extents[child].depth for child in _children(node)), default=0)
            self._extents[node] = _Extent(self._size - size_before, below + 1)
            self._check_node(event, node)
        self._check_limits(event, self._depth + self._extents[node].depth)
        return node

    def _check_limits(self, event: yaml.Event, depth: int) -> None:
        if depth > MAX_DEPTH:
            _refuse(event.start_mark, f"a config may be nested at most {MAX_DEPTH} levels deep")
        if self._nodes > MAX_NODES:
            _refuse(event.start_mark, f"a config may have at most {MAX_NODES:,} keys and values")
        if self._size > MAX_SIZE:
            _refuse(
                event.start_mark,
                f"with its aliases written out, a config may be at most {MAX_SIZE >> 20} MiB",
            )

    def _check_node(self, event: Any, node: yaml.Node) -> None:
        if node.tag.removeprefix(_TAG) not in (*_PLAIN_VALUES, "str", "seq", "map"):
            _refuse(node.start_mark, f"a config takes no tag such as {node.tag.replace(_TAG, '!!')}")
        if isinstance(node, yaml.ScalarNode) and event.implicit[0]:
            _check_unquoted(node)
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)

    def _check_keys(self, node: yaml.MappingNode) -> None:
        lines: dict[object, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag in (_TAG + "seq", _TAG + "map"):
                _refuse(key.start_mark, "a key must be a word, not a list or a mapping")
            merges = key.tag == _TAG + "merge"
            name = key.value if merges else self.construct_object(key)
            if name in lines:
                advice = "; write `<<: [*a, *b]`" if merges else ""
                _refuse(
                    key.start_mark,
                    f"the key {key.value!r} is given twice (first on line {lines[name]}){advice}",
                )
            lines[name] = key.start_mark.line + 1

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            _refuse(node.start_mark, f"cannot read {node.value!r:.40} as {node.tag.removeprefix(_TAG)}")

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        value = int(self.construct_scalar(node), 0)
        str(value)  # Raises for one that is too long to print, as `int` does only for decimal digits.
        return value

    def construct_file_mapping(self, node: yaml.MappingNode) -> FileMapping:
        mapping = FileMapping(self.construct_mapping(node, deep=True))
        mapping.path, mapping.line = self.origin, node.start_mark.line + 1
        mapping.key_lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        # An alias is the node that it names, which stands before its key.
        mapping.templates = {
            self.construct_object(key)
            for key, value in node.value
            if value in self._aliased and value.start_mark.index > key.start_mark.index
        }
        return mapping

    def only_document(self) -> Any:
        """A stray `---` makes an empty document, which does not count."""
        found = None
        while self.check_node():
            start, node = self.peek_event().start_mark, self.get_node()
            if node is not None and node.tag != _TAG + "null":
                if found is not None:
                    _refuse(start, "a second document starts here, and a config is only one")
                found = node
        return None if found is None else self.construct_document(found)


_Loader.yaml_implicit_resolvers = {
    None: [(_TAG + kind, re.compile(rf"(?i:{pattern})\Z")) for kind, pattern in _PLAIN_VALUES.items()]
}
_Loader.add_constructor(_TAG + "map", _Loader.construct_file_mapping)
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _last_line(text: str) -> int:
    return len(f"{text}.".splitlines())


def _decoded(content: bytes, origin: str) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = _last_line(error.object[: error.start].decode(error.encoding, "replace"))
        raise ConfigError(
            f"{origin}:{line}: this is not {error.encoding.upper()}; save the file as UTF-8"
        ) from None


def _explained(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or "not valid YAML"
    if "'\\t'" in problem:
        return "found a tab; YAML takes only spaces"
    if "escape" in problem:
        return f"{problem}; put text with a backslash in single quotes"
    if error.context and error.context_mark:
        # An unclosed bracket or quote is noticed far from where it opened.
        return f"{problem} ({error.context}, on line {error.context_mark.line + 1})"
    return problem


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parses one document. `origin` names it in messages."""
    if len(text) > MAX_SIZE:
        raise ConfigError(f"{origin}: a config may be at most {MAX_SIZE >> 20} MiB")
    text = text if isinstance(text, str) else _decoded(text, origin)
    try:
        return _Loader(text, origin).only_document()
    except yaml.reader.ReaderError as error:
        line = _last_line(text[: error.position])
        raise ConfigError(
            f"{origin}:{line}: YAML does not allow the character {text[error.position]!r}"
        ) from None
    except yaml.MarkedYAMLError as error:
        place = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{place}: {_explained(error)}") from None
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{origin}: not valid YAML: {error}") from None


def load_yaml(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Reads a file that holds a mapping. An empty file is an empty mapping."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        kind = MissingConfigError if isinstance(error, FileNotFoundError) else ConfigError
        raise kind(f"cannot read {name}: {error.strerror}") from None
    document = parse_yaml(content, name)
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{name}: expected `key: value` lines at the top level")
    return document
