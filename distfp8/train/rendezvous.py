"""The ranks compare what they were given in torchrun's store, before any collective can hang."""

import uuid
import zlib
from datetime import timedelta

import torch.distributed as dist

from distfp8.checks.compare import Settings, differences
from distfp8.checks.store import MissingRanks, store_all_reduce
from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import settings_of, spelled
from distfp8.train.config.schema import Config
from distfp8.train.data.corpus import Corpus, fingerprint_of
from distfp8.train.errors import LOST_CONTACT, RunFailed
from distfp8.train.model.world import device_type

_REFUSAL = "refusal"
_WHERE = "the start of training"


def shared_settings(config: Config, corpus: Corpus) -> Settings:
    """What must be alike on all ranks. Files may lie at different paths on different machines."""
    settings = {key: spelled(key, value) for key, value in settings_of(config).items()}
    del settings["data.path"], settings["data.format"], settings["data.val_path"], settings["data.tokenizer"]
    settings["device"] = device_type(config)
    if config.debug.config not in (None, "default"):
        # `debug.initialize` compares what the files say.
        settings["debug.config"] = "a file"
    settings["the tokens of data.path"] = "{:,} with checksum {:08x}".format(*corpus.fingerprint)
    if config.data.val_path:
        validation = fingerprint_of(corpus.val_tokens)
        settings["the tokens of data.val_path"] = "{:,} with checksum {:08x}".format(*validation)
    settings["the first batch, which NumPy shuffles"] = f"{zlib.crc32(corpus.train_batch(0).tobytes()):08x}"
    return settings


def refusal(error: ConfigError) -> Settings:
    """In place of the settings of a rank that will not start."""
    return {_REFUSAL: str(error)}


def _problem(everyone: list[Settings]) -> str:
    for rank, settings in enumerate(everyone):
        if _REFUSAL in settings:
            return f"rank {rank} cannot start: {settings[_REFUSAL]}"
    found = differences(list(range(len(everyone))), everyone, absent="nothing")
    return f"the ranks differ in {found[0]}" if found else ""


def rendezvous(settings: Settings, seconds: float) -> dist.Store:
    """Raises the same ConfigError on all ranks, or returns a part of torchrun's store that is new and empty.

    After a restart, a process group would find the addresses of dead ranks in the rest of it.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    store.set_timeout(timedelta(seconds=seconds))

    def decide(everyone: list[Settings]) -> tuple[str, str]:
        return _problem(everyone), uuid.uuid4().hex

    try:
        problem, run_id = store_all_reduce(settings, decide, _WHERE, list(range(size)), store, rank)
    except MissingRanks as error:
        raise RunFailed(str(error), LOST_CONTACT) from None
    if problem:
        raise ConfigError(problem)
    return dist.PrefixStore(f"distfp8/{run_id}", store)
