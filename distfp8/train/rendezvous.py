"""The ranks meet in torchrun's store and compare what they were given, before any collective can hang."""

import zlib
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from distfp8.checks.layer_matching import ranks_by_value
from distfp8.config_files import ConfigError
from distfp8.debug.meetings import AbsentRanks, Meeting
from distfp8.train.config.arguments import settings_of, spelled
from distfp8.train.config.schema import Config
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import LOST_CONTACT, RunFailed
from distfp8.train.model.world import device_type

Facts = dict[str, str]
_REFUSAL = "refusal"


def facts_of(config: Config, corpus: Corpus) -> Facts:
    """What must be alike on all ranks. Files may lie at different paths on different machines."""
    facts = {key: spelled(key, value) for key, value in settings_of(config).items()}
    del facts["data.path"], facts["data.format"]
    facts["device"] = device_type(config)
    if config.debug.config not in (None, "default"):
        # `debug.initialize` compares what the files say.
        facts["debug.config"] = "a file"
    facts["the tokens of data.path"] = "{:,} with checksum {:08x}".format(*corpus.fingerprint)
    facts["the first batch, which NumPy shuffles"] = f"{zlib.crc32(corpus.train_batch(0).tobytes()):08x}"
    return facts


def refusal(error: ConfigError) -> Facts:
    """In place of the facts of a rank that will not start."""
    return {_REFUSAL: str(error)}


def _objection(everyone: Sequence[Facts]) -> str:
    for rank, facts in enumerate(everyone):
        if _REFUSAL in facts:
            return f"rank {rank} cannot start: {facts[_REFUSAL]}"
    for name in dict.fromkeys(name for facts in everyone for name in facts):
        values = [facts.get(name, "nothing") for facts in everyone]
        if len(set(values)) > 1:
            return f"the ranks differ in {name} ({ranks_by_value(list(range(len(values))), values)})"
    return ""


def meet_in(store: dist.Store, rank: int, size: int, facts: Facts, seconds: float) -> dist.Store:
    """Raises the same ConfigError on all ranks, or returns a part of the store that is new and empty.

    After a restart, a process group would find the addresses of dead ranks in the rest of it.
    """
    store.set_timeout(timedelta(seconds=seconds))
    meeting = Meeting("the start of training", list(range(size)), store, rank)
    try:
        objection = meeting.decide(facts, _objection)
    except AbsentRanks as error:
        raise RunFailed(str(error), LOST_CONTACT) from None
    if objection:
        meeting.part()
        raise ConfigError(objection)
    return dist.PrefixStore("group", meeting.room)


def meet(facts: Facts, seconds: float) -> dist.Store:
    """`meet_in` the store that the environment names."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    return meet_in(store, rank, size, facts, seconds)
