"""Text that must be valid Unicode: whole files for a tokenizer, and the records of JSON Lines."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from distfp8.config_files import ConfigError
from distfp8.persistence.errors import first_few

# Its text, in blocks.
Document = Iterable[str]

_BLOCK_CHARACTERS = 2**15
_LONGEST_LINE = 2**26
# Bytes that are not UTF-8, as `_opened` passes them on, and the NULs of UTF-16 that has no BOM.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _check_text(text: str, path: str, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ConfigError(
            f"{path}:{line}: the byte 0x{ord(found[0]) & 255:02x} is not UTF-8 text; save the file as UTF-8, "
            "or convert it with iconv"
        )


def _blocks(path: str) -> Iterator[str]:
    line = 1
    with _opened(path) as file:
        while text := file.read(_BLOCK_CHARACTERS):
            _check_text(text, path, line)
            line += text.count("\n")
            yield text


def _field(line: str, name: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigError(f"{place}: data.text_field needs a JSON object on each line: {cause}") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{place}: data.text_field needs a JSON object on each line, not {line[:20]!r}")
    if name not in record:
        raise ConfigError(f"{place}: the record has no field {name!r}; it has [{first_few(list(record))}]")
    if not isinstance(text := record[name], str):
        raise ConfigError(f"{place}: the field {name!r} must be a string, not {json.dumps(text)[:40]}")
    if found := _SURROGATE.search(text):
        raise ConfigError(f"{place}: the field {name!r} has {found[0]!a}, which is half of a character")
    return text


def _records(path: str, field: str) -> Iterator[str]:
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            _check_text(line, path, number)
            if len(line) == _LONGEST_LINE:
                raise ConfigError(f"{path}:{number}: the line has {_LONGEST_LINE:,} characters or more")
            if line.strip():
                yield _field(line.rstrip(), field, f"{path}:{number}")


def in_blocks(text: str) -> Document:
    return (text[start : start + _BLOCK_CHARACTERS] for start in range(0, len(text), _BLOCK_CHARACTERS))


def read_documents(paths: Sequence[str], field: str | None, record_end: str) -> Iterator[Document]:
    """Each file, or with a `field` each record that is not empty, followed by `record_end`."""
    for path in paths:
        if field is None:
            yield _blocks(path)
        else:
            yield from (in_blocks(text + record_end) for text in _records(path, field) if text)
