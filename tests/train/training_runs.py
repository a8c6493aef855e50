"""Whole runs of a very small model, inside the shared rank processes."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import torch.distributed as dist

from distfp8.config_files import ConfigError
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import RunFailed
from distfp8.train.resolve import resolve_config
from distfp8.train.run.loop import train
from distfp8.train.run.trainer import Trainer

SMALL = (
    "device=cpu model.num_layers=1 model.hidden_size=32 model.ffn_hidden_size=64 train.seq_len=8 "
    "train.global_batch_size=8 train.micro_batch_size=2 train.steps=6 optim.warmup_steps=2 eval.every=3 "
    "eval.batches=1 checkpoint.every=2 debug.config=none"
)
EVERY_STEP = (
    "all: {enabled: true, layers: {layer_types: [all]}, transformer_engine: "
    "{LogTensorStats: {enabled: true, tensors: [activation, gradient], stats: [max], freq: 1}}}"
)


class Stop(Exception):
    pass


def config_of(out_dir, words):
    # A model to start from has its own sizes.
    small = [word for word in SMALL.split() if not ("init_from" in words and word.startswith("model."))]
    return resolve_config([*small, f"out_dir={out_dir}", *shlex.split(words)])


def run(out_dir, words="", stop_at=None):
    """What the run printed, or the message of its refusal. It breaks off when step `stop_at` begins."""
    config, printed, real = config_of(out_dir, words), io.StringIO(), Trainer.step

    def step(trainer, number, lr):
        if number == stop_at:
            raise Stop
        return real(trainer, number, lr)

    with redirect_stdout(printed), redirect_stderr(printed), mock.patch.object(Trainer, "step", step):
        try:
            train(config, Corpus(config))
        except (ConfigError, RunFailed, Stop) as error:
            print(error)
    dist.barrier()
    return printed.getvalue()


def log(out_dir, name="metrics.jsonl"):
    records = [json.loads(line) for line in (out_dir / name).read_text().splitlines()]
    return [{key: value for key, value in record.items() if key != "tokens_per_s"} for record in records]


def text_log(out_dir):
    """The statistics in Transformer Engine's form, without their times."""
    (file,) = out_dir.glob("nvdlfw_inspect_statistics_logs/*.log")
    return [line.partition(" - ")[2] for line in file.read_text().splitlines()]


def files(out_dir):
    return {file: file.read_bytes() for file in out_dir.rglob("*") if file.is_file()}


def checkpoints(out_dir):
    return sorted(int(path.name.removeprefix("step_")) for path in (out_dir / "checkpoints").iterdir())
