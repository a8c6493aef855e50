import gzip

import numpy as np
import pytest

from distfp8.config_files import ConfigError
from distfp8.train import data
from distfp8.train.arguments import parse_config
from distfp8.train.data import Corpus

SMALL = ["train.seq_len=8", "train.global_batch_size=4", "model.vocab_size=70000"]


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


def test_text_files_are_joined_as_bytes(tmp_path):
    one, two = "é".encode() * 100, "ü".encode("utf-16") * 50
    (tmp_path / "a é.txt").write_bytes(one)
    (tmp_path / "b.txt").write_bytes(two)
    assert corpus("data.path=[a é.txt, b.txt]").tokens.tobytes() == one + two
    assert corpus("data.path=b.txt").tokens.tobytes() == two


def test_builtin_validation_text_repeats_no_training_paragraph():
    tokens = Corpus(parse_config([]))
    text = tokens.tokens.tobytes()
    training, validation = text[: tokens.train_size].split(b"\n\n"), text[tokens.train_size :].split(b"\n\n")
    assert len(training) > 1000 and not set(training[:-1]) & set(validation[1:])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=empty.txt", "too short: 0 of the 0 tokens in empty.txt are for training"),
        (
            "train.seq_len=961",
            "too short: 961 of the 1011 tokens .* training, and train.seq_len=961 needs 962",
        ),
        ("train.seq_len=50", "too short: 50 of the 1011 tokens .* validation"),
        ("model.vocab_size=1010", r"token id 1010 at position 1010 of positions.npy .*vocab_size=1010"),
        ("data.path=negative.npy", "token id -100 at position 0"),
        ("data.path=floats.npy", "1-D array of integers, not float64"),
        ("data.path=cut.npy", "cut.npy is not a complete .npy array"),
        ("data.path=empty.txt data.format=npy", "empty.txt is not a complete .npy array"),
        ("data.path=odd.bin", "set data.format"),
        ("data.path=odd.bin data.format=uint16", "3 bytes, which is not a whole number of uint16"),
        ("data.path=[positions.npy,positions.npy]", "only one token file"),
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
