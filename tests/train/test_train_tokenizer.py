"""`data.tokenizer`: the ids are those of transformers for the whole text."""

import json
import tracemalloc
from pathlib import Path

import pytest

from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import parse_config
from distfp8.train.data import documents
from distfp8.train.data import tokenizer as encoding
from distfp8.train.data.corpus import Corpus
from pretrained_models import TEXT, tokenizer, tokenizers


@pytest.fixture(autouse=True)
def in_small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # So that blocks end at every kind of character.
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 53)
    monkeypatch.setattr(encoding, "_CONTEXT_CHARACTERS", 20)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 999)
    tokenizer().save_pretrained("bpe")


def tokens(*words):
    small = ["model.vocab_size=300", "train.seq_len=8", "eval.every=0", "data.tokenizer=bpe"]
    return Corpus(parse_config([*small, *words])).tokens.tolist()


def document(text):
    return [*tokenizer()(text).input_ids, tokenizer().eos_token_id]


def test_each_file_is_a_document_however_it_was_saved():
    Path("a.txt").write_text(TEXT + "  ")
    Path("b.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    Path("empty.txt").touch()
    assert tokens("data.path=[a.txt, empty.txt, b.txt]") == document(TEXT + "  ") + document(TEXT)


def test_each_record_is_a_document():
    texts = [TEXT, "a", " b </s>"]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    expected = [token for text in texts for token in document(text)]
    assert tokens("data.path=a.jsonl", "data.text_field=text") == expected


def test_a_tokenizer_that_marks_the_start_of_a_text_does_so_once():
    pieces = tokenizers.SentencePieceBPETokenizer()
    pieces.train_from_iterator([TEXT], 90, show_progress=False)
    expected = pieces.encode(TEXT).ids
    pieces.enable_truncation(5)
    pieces.save("tokenizer.json")
    Path("a.txt").write_text(TEXT)
    assert tokens("data.path=a.txt", "data.tokenizer=tokenizer.json") == expected


@pytest.mark.parametrize(("name", "place"), [("cp1252", "41: the byte 0xe9"), ("utf-16", "1: the byte 0xff")])
def test_another_encoding_is_named(name, place):
    Path("a.txt").write_text("a line\n" * 40 + "café", encoding=name)
    with pytest.raises(ConfigError, match=f"a.txt:{place} is not UTF-8 text"):
        tokens("data.path=a.txt")


def test_a_long_line_is_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 500)
    Path("a.txt").write_text("plaît plaît " * 25_000)
    blocks = encoding.encode(tokenizer(), documents.read_documents(["a.txt"], None, ""))
    tracemalloc.start()
    try:
        size = sum(map(len, blocks))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2
