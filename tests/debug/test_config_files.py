"""YAML as people write and save it, and YAML that is refused."""

import codecs
import re
from pathlib import Path

import pytest
import yaml

from distfp8 import config_files
from distfp8.config_files import ConfigError, load_yaml, locate, read_number
from distfp8.debug.sections import load_config
from distfp8.train.config.arguments import parse_config

DEBUG = """\
stats:  # café
  enabled: true
  layers: {layer_types: [fc1], layer_numbers: all}
  LogTensorStats: {enabled: true, tensors: [weight], stats: [max], freq: 300}
  transformer_engine:
    LogFp8TensorStats: {enabled: true, tensors: [gradient], stats: [mse], freq: 300}
"""
TRAINING = """\
out_dir: 2026-01-31  # café
parallel: {fsdp: true}
fp8: {recipe: current}
optim: {lr: 0.0003}
eval: {every: 300}
log: {every: 300}
"""


def typed(*pairs):
    def retype(text):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            text = re.sub(old, new, text)
        return text.encode()

    return retype


SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "crlf": typed("\n", "\r\n"),
    "cr": typed("\n", "\r"),
    "markers": lambda text: f"---\n{text}---\n".encode(),
    "exponents": typed("0.0003", "3e-4", "300", "3E2"),
    "underscores": typed("0.0003", ".000_3", "300", "+3_00"),
    "quotes": typed("0.0003", "'3e-4'", "300", '"300"', "true", "'true'"),
    "yes": typed("true", "yes"),
    "capitals": typed(r"\b(true|current|fc1|all|weight|gradient|max|mse)\b", lambda word: word[0].upper()),
    "anchors": typed(
        *("eval: ", "eval: &often ", "log: .*", "log: *often"),
        *("LogTensorStats: ", "LogTensorStats: &base ", r"enabled: true(.*mse\]), freq: 300", r"<<: *base\1"),
    ),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_is_written(tmp_path, save):
    path = tmp_path / "mes réglages.yaml"
    path.write_bytes(save(TRAINING))
    overrides = "out_dir=2026-01-31 parallel.fsdp=true fp8.recipe=current optim.lr=0.0003 eval.every=300"
    assert parse_config([str(path)]) == parse_config([*overrides.split(), "log.every=300"])
    path.write_bytes(save(DEBUG))
    (section,), (clean,) = load_config(path), load_config(yaml.safe_load(DEBUG))
    assert section.rules == clean.rules
    assert section.selects("0.fc1") and not section.selects("0.fc2")


def laughs(merged):
    """Nine lines that stand for a billion values."""
    form = "{{<<: [{}]}}" if merged else "[{}]"
    lines = (f"k{i}: &k{i} " + form.format(", ".join([f"*k{i - 1}"] * 10)) for i in range(1, 10))
    return "k0: &k0 {a: 1}\n" + "\n".join(lines)


REFUSED = {
    "twice": ("a: 1\nb: 2\n'a': 3", r"3: .*'a' is given twice \(first on line 1\)"),
    "twice in a merge": ("a:\n  <<: {b: 1, b: 2}", "2: .*twice"),
    "twice by value": ("yes: 1\non: 2", "2: .*twice"),
    "two merges": ("a: &a {x: 1}\nb:\n  <<: *a\n  <<: *a", r"4: .*\[\*a, \*b\]"),
    "tab": ("a:\n\tb: 1", "2: .*tab"),
    "no-break space": ("a:\n  b:\u00a01\n  c: 2", "2: found a no-break space"),
    "curly quotes": ("a: [\u201cfc1\u201d]", "1: found a left double quotation mark"),
    "octal": ("a: 1\nb: 010", "2: 010 is ambiguous"),
    "base 60": ("a: 1:30", "1: 1:30 is ambiguous"),
    "thousands": ("a: 1,000", "1: 1,000 is ambiguous"),
    "thousands in a list": ("a: [1,000]", "1: 000 is ambiguous"),
    "thousands with a point": ("a: 10.000", "1: 10.000 is ambiguous"),
    "two documents": ("a: 1\n---\na: 2", "2: a second document"),
    "unclosed": ("a: [1\nb: 2\n", "2: .*on line 1"),
    "backslash": ('a: "blocks\\.1"', "1: .*single quotes"),
    "code": ("a: !!python/object/apply:print [1]", "1: .*no tag"),
    "wrong tag": ("a: !!bool maybe", "1: cannot read 'maybe' as bool"),
    "endless digits": ("a: " + "1" * 5000, "1: cannot read"),
    "list as key": ("[a]: 1", "1: a key must be a word"),
    "tagged key": ("!!seq a: 1", "1: a key must be a word"),
    "latin-1": (b"a: 1\r\n# caf\xe9\r\n", "2: .*save the file as UTF-8"),
    "control character": ("a: 1\nb: \x1b", r"2: .*'\\x1b'"),
    "unknown alias": ("a: *b", "1: .*'b'"),
    "cycle": ("a: &a [1, *a]", "1: .*inside its own anchor"),
    "size": ("#" * 2**20 + "\n", " a config may be at most 1 MiB"),
    "a flat list": ("a: [" + "1," * 500_000 + "]", "1: .*at most 65,536 keys and values"),
    "a huge hex number": ("a: 0x" + "f" * 9000, "1: cannot read '0xfff.* as int$"),
    "a huge key": (
        2 * f"? {'k' * 400_000}\n: 1\n",
        r"3: the key 'k{1,400} \[\.\.\.\] k{1,400}' is given twice",
    ),
    "nesting": ("a: " + "[" * 100_000, "1: .*32 levels"),
    "nesting by aliases": (
        "k0: &k0 1" + "".join(f"\nk{i + 1}: &k{i + 1} [*k{i}]" for i in range(40)),
        "32: .*32",
    ),
    "aliases": (laughs(False), "7: .*aliases written out"),
    "merges": (laughs(True), "7: .*aliases written out"),
    "aliases of a long text": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "2: .*aliases written out"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_refused_is_named_with_file_and_line(tmp_path, content, message):
    path = tmp_path / "bad.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError, match=re.escape(f"{path}:") + message):
        load_yaml(path)


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(ConfigError, match="at most 1 MiB"):
        load_yaml("/dev/zero")


def test_values():
    text = "[0, -0x1F, 0o17, 1., -.5, 1.500, 1e3, .INF, '010', !!str 1:30, 2-5, =, NULL, tRUE, Off, n]"
    expected = [
        0,
        -31,
        15,
        1.0,
        -0.5,
        1.5,
        1e3,
        float("inf"),
        "010",
        "1:30",
        "2-5",
        "=",
        None,
        True,
        False,
        "n",
    ]
    assert repr(config_files.parse_yaml(text, "text")) == repr(expected)


def test_a_mappings_own_keys_and_then_the_first_merged_win():
    text = "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2, z: 2}\nc:\n  x: 3\n  <<: [*b, *a]"
    merged = config_files.parse_yaml(text, "text")["c"]
    assert merged == {"x": 3, "y": 2, "z": 2}
    assert (locate(merged, "x"), locate(merged, "y")) == ("text:4: ", "text:2: ")


def test_a_key_may_be_there_only_for_its_anchor(tmp_path):
    path = tmp_path / "debug.yaml"
    templates = "often: &often 300\nbase: &base {enabled: true}\n"
    text = templates + DEBUG.replace("300", "*often").replace("enabled: true", "<<: *base")
    path.write_text(text)
    assert [s.rules for s in load_config(path)] == [s.rules for s in load_config(yaml.safe_load(DEBUG))]
    for idle in ("unused: &unused 1", "copy: *often"):
        path.write_text(text + idle)
        with pytest.raises(ConfigError, match=r":9: .*a section must hold"):
            load_config(path)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "config-files.md").read_text()
    (section,) = load_config(config_files.parse_yaml(page.split("```")[1].removeprefix("yaml"), "page"))
    assert [(rule.tensor, rule.schedule.freq) for rule in section.rules] == [("activation", 5)] * 2


def test_numbers_in_text():
    assert [read_number(text) for text in ("3e-4", " -12 ", "9007199254740993")] == [3e-4, -12, 2**53 + 1]
    for other in ("010", "1.000", "1,5", "nan", "1e999", "", True, None, [1], 10**400):
        assert read_number(other) is None


def test_a_name_cannot_add_a_line_to_an_error():
    with pytest.raises(ConfigError) as caught:
        load_config({"a\nERROR \x1b[2J": {"enabled": "maybe"}})
    assert str(caught.value).startswith(r"a\nERROR \x1b[2J: enabled must be")
