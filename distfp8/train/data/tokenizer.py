"""Loads `data.tokenizer`, and runs it over documents of any length in bounded memory."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config
from distfp8.train.data.documents import Document
from distfp8.train.pretrained.hub import has_tokenizer, one_line_errors, require
from distfp8.train.saved_runs import find_run, resumed_run

# A block is tokenized with this much of its neighbours, so that no word is cut where it ends.
_CONTEXT_CHARACTERS = 2**10
_BATCH_CHARACTERS = 2**18


def load_tokenizer(config: Config) -> Any:
    """One of transformers, or None if the tokens are bytes."""
    if (source := config.data.tokenizer) is None:
        return None
    transformers, own = require("transformers"), resumed_run(config)
    # A resume takes the run's own copy: the original may have changed, or be gone.
    run = own if own and own.config.data.tokenizer == source else find_run(source)
    with one_line_errors(f"data.tokenizer: cannot load {source}"):
        if run is None and os.path.isfile(source):
            return transformers.PreTrainedTokenizerFast(tokenizer_file=source)
        folder = source if run is None else str(run.files)
        if (run and not run.files) or not has_tokenizer(folder):
            raise ConfigError(f"data.tokenizer: found no tokenizer in {source}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.is_fast:
        raise ConfigError(f"data.tokenizer: {source} needs a tokenizer.json")
    return tokenizer


class _Piece(NamedTuple):
    """A block between its neighbours' text. Its tokens are those that start from `start` to `end`."""

    text: str
    start: int
    end: int
    is_last: bool


def _pieces(document: Document) -> Iterator[_Piece]:
    before = ""
    for block, following in itertools.pairwise(itertools.chain(document, [""])):
        text = before + block + following[:_CONTEXT_CHARACTERS]
        yield _Piece(text, len(before), len(before) + len(block), not following)
        before = block[-_CONTEXT_CHARACTERS:]


def _batches(documents: Iterable[Document]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in itertools.chain.from_iterable(map(_pieces, documents)):
        batch.append(piece)
        # A piece costs memory however short it is.
        size += len(piece.text) + 64
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode(tokenizer: Any, documents: Iterable[Document]) -> Iterator[bytes]:
    """uint32 ids. A document starts with BOS if the tokenizer adds one, and ends with EOS if it has one."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    first = [bos] if tokenizer("").input_ids[:1] == [bos] else []
    for batch in _batches(documents):
        texts, kept = [piece.text for piece in batch], []
        with one_line_errors("data.tokenizer cannot encode the text"):
            encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for piece, ids, spans in zip(batch, encoded.input_ids, encoded.offset_mapping, strict=True):
            # A token of trailing spaces can be given the very end as its start.
            end = piece.end + piece.is_last
            kept += first if piece.start == 0 else []
            kept += [token for token, (at, _) in zip(ids, spans, strict=True) if piece.start <= at < end]
            kept += [eos] if piece.is_last and eos is not None else []
        yield np.array(kept, np.uint32).tobytes()
