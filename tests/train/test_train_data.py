import gzip
import json
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import parse_config
from distfp8.train.data import corpus as data
from distfp8.train.data import documents, joined, text
from distfp8.train.data.corpus import Corpus
from training_runs import run

SMALL = ["train.seq_len=8", "train.global_batch_size=4", "model.vocab_size=70000"]
BOOK = "Un café, s\u2019il vous plaît.\n\n\t日本語 \U0001f600\u2028 \n" * 300


@pytest.fixture(autouse=True)
def in_a_folder_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each token is its own position, so a batch shows where it came from.
    np.save("positions.npy", np.arange(1011))


def corpus(*words):
    return Corpus(parse_config([*SMALL, "data.path=positions.npy", *words]))


def test_an_epoch_visits_each_window_once_and_the_next_has_another_order():
    tokens = corpus()
    assert tokens.train_size == 961
    first, second = np.concatenate([tokens.train_batch(step) for step in range(60)]).reshape(2, 120, 9)
    assert sorted(first[:, 0]) == sorted(second[:, 0]) == list(range(0, 960, 8))
    assert (first != second).any()
    assert (np.diff(first) == 1).all()


def test_validation_is_held_out_and_spans_its_part():
    tokens = corpus()
    validation = np.concatenate([tokens.val_batch(index) for index in range(4)])
    training = np.concatenate([tokens.train_batch(step) for step in range(60)])
    assert (training.max(), validation.min(), validation.max()) == (960, 961, 1010)


def test_batches_depend_on_seed_and_step_alone():
    whole = corpus()
    for step in (45, 0, 29, 30):
        for dp in (2, 4):
            shares = [corpus("train.micro_batch_size=1").train_batch(step, rank, dp) for rank in range(dp)]
            np.testing.assert_array_equal(np.concatenate(shares), whole.train_batch(step))
    np.testing.assert_array_equal(
        np.concatenate([whole.val_batch(1, r, 2) for r in (0, 1)]), whole.val_batch(1)
    )
    assert (corpus("train.seed=1").train_batch(0) != whole.train_batch(0)).any()


@pytest.mark.parametrize(("name", "top"), [("uint16", 65535), ("uint32", 69999)])
def test_raw_token_files_are_mapped(name, top):
    np.arange(top - 1010, top + 1).astype(name).tofile("tokens.bin")
    tokens = corpus("data.path=tokens.bin", f"data.format={name}")
    assert isinstance(tokens.tokens, np.memmap)
    np.testing.assert_array_equal(tokens.train_batch(0), corpus().train_batch(0) + top - 1010)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_gives_the_same_tokens_however_it_was_saved(encoding, bom, line_end, monkeypatch):
    # So that blocks end at every kind of character.
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 53)
    Path("book.txt").write_bytes((bom + BOOK.replace("\n", line_end)).encode(encoding))
    np.save("book.npy", np.frombuffer(BOOK.encode(), np.uint8))
    saved, clean = corpus("data.path=book.txt"), corpus("data.path=book.npy")
    assert saved.tokens[:].tobytes() == BOOK.encode()
    assert saved.fingerprint == clean.fingerprint
    for step in range(5):
        np.testing.assert_array_equal(saved.train_batch(step), clean.train_batch(step))
    np.testing.assert_array_equal(saved.val_batch(3), clean.val_batch(3))
    assert len(saved.notes) == (encoding != "utf-8" or bom != "") + (line_end != "\n")


@pytest.mark.parametrize(
    ("content", "tokens"),
    [
        (b"caf\xe9 \x93\xfa\r\n", b"caf\xe9 \x93\xfa\n"),
        ("я и".encode("utf-16-le"), b"O\x04 \x008\x04"),
        ("café".encode("utf-16")[:-1], b"caf\xef\xbf\xbd"),
    ],
    ids=["legacy", "undetected", "cut"],
)
def test_text_that_is_not_valid_unicode_works(content, tokens):
    Path("a é.txt").write_bytes(BOOK.encode("utf-8-sig"))
    Path("empty.txt").touch()
    Path("b.txt").write_bytes(content)
    joined = corpus("data.path=[a é.txt, empty.txt, b.txt]")
    assert joined.tokens.tobytes() == BOOK.encode() + tokens
    assert joined.notes["the BOM is left out"] == ["a é.txt"]


def test_uint8_keeps_every_byte():
    Path("book.txt").write_text(BOOK, encoding="utf-16", newline="\r\n")
    tokens = corpus("data.path=book.txt", "data.format=uint8").tokens
    assert tokens.tobytes() == Path("book.txt").read_bytes()


def test_text_is_not_held_in_memory():
    Path("book.txt").write_text("a line of text\n" * 2**19, encoding="utf-16")
    tracemalloc.start()
    try:
        tokens = corpus("data.path=book.txt", "train.seq_len=1024")
        tokens.train_batch(0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tokens.tokens) == 15 * 2**19 > 3 * peak


def test_converted_text_outlasts_its_file_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    book = Path("book.txt")
    book.write_text(BOOK, encoding="utf-16")
    tokens = corpus("data.path=book.txt")
    book.write_text("Something else")
    book.unlink()
    assert tokens.tokens.tobytes() == BOOK.encode()
    assert [path.name for path in tmp_path.iterdir()] == ["positions.npy"]


def test_only_text_to_convert_needs_room_and_a_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("plain.txt").write_bytes(BOOK.encode())
    Path("book.txt").write_text(BOOK, encoding="utf-16")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        plain = corpus("data.path=plain.txt")
        with pytest.raises(ConfigError, match=f"copy of the text to {tmp_path}: File too large; set TMPDIR"):
            corpus("data.path=book.txt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert plain.tokens.tobytes() == BOOK.encode()


def test_several_token_files_are_read_as_one(monkeypatch):
    monkeypatch.setattr(joined, "_OPEN_FILES", 2)
    parts = np.split(np.arange(1011), [3, 3, 7, 500])
    for index, (part, dtype) in enumerate(zip(parts, ["u1", "i4", "i8", ">u2", "u8"], strict=True)):
        np.save(f"{index}.npy", part.astype(dtype))
    several, one = corpus("data.path=[0.npy, 1.npy, 2.npy, 3.npy, 4.npy]"), corpus()
    assert several.fingerprint == one.fingerprint
    for step in range(30):
        np.testing.assert_array_equal(several.train_batch(step), one.train_batch(step))
    np.testing.assert_array_equal(several.val_batch(3), one.val_batch(3))


def test_with_a_validation_file_the_whole_corpus_trains():
    np.save("held.npy", np.arange(5000, 5100))
    tokens = corpus("data.val_path=held.npy")
    validation = np.concatenate([tokens.val_batch(index) for index in range(4)])
    assert (tokens.train_size, validation.min(), validation.max()) == (1011, 5000, 5099)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
@pytest.mark.parametrize("escaped", [True, False])
def test_records_give_their_field_however_they_were_saved(encoding, line_end, escaped):
    lines = [json.dumps({"id": 1, "body": body}, ensure_ascii=escaped) for body in (BOOK, "", "Fin")]
    Path("a.jsonl").write_bytes(line_end.join(lines).encode(encoding))
    tokens = corpus("data.path=[a.jsonl, a.jsonl]", "data.text_field=body").tokens
    assert tokens.tobytes() == f"{BOOK}\n\nFin\n\n".encode() * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "needs a JSON object on each line: Unterminated string"),
        (b'[{"text": "a"}]', "needs a JSON object on each line, not"),
        (b'{"Text": "a", "id": 1}', r"has no field 'text'; it has \[Text, id\]"),
        (b'{"text": null}', "must be a string, not null"),
        (rb'{"text": "\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "the byte 0xe9 is not UTF-8 text; save the file as UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "the byte 0x00 is not UTF-8"),
        (b" " * 99, "the line has 64 characters or more"),
    ],
)
def test_a_bad_record_is_named_by_its_line(line, message, monkeypatch):
    monkeypatch.setattr(documents, "_LONGEST_LINE", 64)
    Path("a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(ConfigError, match=f"a.jsonl:3: .*{message}"):
        corpus("data.path=a.jsonl", "data.text_field=text")


def test_builtin_validation_text_repeats_no_training_paragraph():
    tokens = Corpus(parse_config([]))
    training, validation = (
        part.tobytes().split(b"\n\n") for part in np.split(tokens.tokens, [tokens.train_size])
    )
    assert len(training) > 1000 and not set(training[:-1]) & set(validation[1:])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=[empty.txt,empty.txt]", "too short: 0 of the 0 tokens in 2 files"),
        ("data.path=empty.txt", "too short: 0 of the 0 tokens in empty.txt are for training"),
        (
            "train.seq_len=961",
            "too short: 961 of the 1011 tokens .* training, and train.seq_len=961 needs 962",
        ),
        ("train.seq_len=50", "too short: 50 of the 1011 tokens .* validation"),
        ("model.vocab_size=1010", r"token id 1010 at position 1010 of positions.npy .*vocab_size=1010"),
        ("data.path=book.txt model.vocab_size=128", "token id 240 at position 42 of book.txt"),
        ("data.path=negative.npy", "token id -100 at position 0"),
        ("data.path=floats.npy", "1-D array of integers, not float64"),
        ("data.path=cut.npy", "cut.npy is not a complete .npy array"),
        ("data.path=empty.txt data.format=npy", "empty.txt is not a complete .npy array"),
        ("data.path=odd.bin", "set data.format"),
        ("data.path=odd.bin data.format=uint16", "3 bytes, which is not a whole number of uint16"),
        ("data.path=[positions.npy,book.txt]", "text files or token files, but not both"),
        ("data.val_path=gone.npy", "data.val_path: cannot read gone.npy"),
        ("data.val_path=empty.txt", "too short: 0 of the 0 tokens in empty.txt are for validation"),
        ("data.val_path=negative.npy", "token id -100 at position 0 of negative.npy"),
        ("data.path=[positions.npy,negative.npy]", "token id -100 at position 1011 of 2 files"),
        ("data.text_field=text", "data.text_field has no effect on the token file positions.npy"),
        ("data.path=none data.text_field=text", "data.text_field needs a data.path"),
        ("data.path=[empty.txt,gone.txt]", "cannot read gone.txt"),
        ("data.path=gone.npy", "cannot read gone.npy"),
        ("data.path=.", "data.path: . is a folder or a pipe"),
        ("data.path=book.txt.gz", "book.txt.gz is not plain text: unpack it"),
        ("data.path=positions.npy data.format=uint32", "is a .npy array, whose header"),
        ("data.path=none data.format=uint16", "needs a data.path"),
    ],
)
def test_bad_data_is_refused_by_name(words, message, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(b"a book"))
    (tmp_path / "book.txt").write_text(BOOK, encoding="utf-16")
    (tmp_path / "odd.bin").write_bytes(b"abc")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "positions.npy").read_bytes()[:1000])
    np.save("floats.npy", np.zeros(500))
    np.save("negative.npy", np.arange(-100, 500))
    with pytest.raises(ConfigError, match=message):
        corpus(*words.split())


def test_without_validation_the_whole_corpus_can_train():
    assert corpus("eval.every=0", "data.val_fraction=0", "train.seq_len=1010").train_batch(0).max() == 1010


def test_ids_past_the_first_scan_are_caught_when_read(monkeypatch):
    monkeypatch.setattr(data, "_SCANNED_AT_START", 100)
    tokens = corpus("model.vocab_size=960")
    with pytest.raises(ConfigError, match="token id 960 at position 960"):
        for step in range(30):
            tokens.train_batch(step)


@pytest.mark.parametrize(("name", "warns"), [("corpus.JSONL", True), ("corpus.txt", False)])
def test_records_are_trained_on_with_a_warning(ranks, tmp_path, name, warns):
    (tmp_path / name).write_text('{"text": "Some words."}\n' * 500)
    first, second = ranks(2).run(run, tmp_path / "run", f"data.path={tmp_path / name} train.steps=2")
    assert ("learns the JSON" in first) == warns and "loss" in first and not second
