"""The trainer settings of a run: those of a size, then the user's, then the variant's."""

import re
import sys
import sysconfig
from pathlib import Path

import torch

from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import parse_config, read_settings
from distfp8.train.config.schema import Config, TrainConfig
from distfp8.train.resolve import resolve_config
from loss_gaps.variants import VARIANTS

_COMMON = "optim.final_lr_ratio=0 debug.config=none"
_NARROW = "model.hidden_size=64 model.ffn_hidden_size=192 model.num_heads=4 model.num_kv_heads=2"
# From the trainer's init_std, a model this narrow learns less, and paired runs drift further apart.
SIZES = {
    "small": (
        f"{_NARROW} model.init_std=0.1 train.steps=400 train.micro_batch_size=16 optim.lr=2e-3 "
        "optim.warmup_steps=40 eval.batches=64"
    ),
    "longer": (
        f"{_NARROW} model.init_std=0.125 train.steps=800 train.micro_batch_size=16 optim.lr=3e-3 "
        "optim.warmup_steps=40 eval.batches=64"
    ),
    "large": (
        "model.hidden_size=1024 model.ffn_hidden_size=2816 model.num_layers=12 model.num_heads=16 "
        "train.steps=1200 train.seq_len=1024 train.global_batch_size=32 train.micro_batch_size=32 "
        "optim.lr=6e-4 optim.warmup_steps=120 eval.batches=32"
    ),
}
_SET_BY_THE_BENCHMARK = ("out_dir", "train.seed")
# Patterns for the trainer's keys that our loop reads too.
_READ = (
    r"device|model\..*|data\..*|fp8\.(?!all_gather).*|eval\.batches|debug\.config",
    r"train\.(steps|seq_len|global_batch_size|micro_batch_size|dtype|recompute)",
    r"optim\.(lr|warmup_steps|final_lr_ratio|beta1|beta2|eps|weight_decay|max_grad_norm)",
    r"parallel\.(sequence_parallel|timeout)",
)
# The first release took these, so they only warn. Values that would matter fail the baseline's preflight.
_UNUSED = (
    r"checkpoint\.(every|keep)|eval\.every|log\.every|optim\.max_skipped_steps"
    r"|parallel\.(tp|fsdp|pipelined|fp8_reduce_scatter)|fp8\.all_gather"
)
_NOT_IN_THE_TWIN = ("qkv_bias", "qk_norm", "rope_scaling")


def common_settings(size: str, given: list[str]) -> list[str]:
    words = [*_COMMON.split(), *SIZES[size].split()]
    if "model.init_from" in read_settings(given):
        words = [word for word in words if not word.startswith("model.")]
    return [*words, *given]


def check_settings(given: list[str], names: list[str]) -> None:
    ours = set(_SET_BY_THE_BENCHMARK).union(*(read_settings(VARIANTS[n].settings.split()) for n in names))
    ours |= {"debug.config" for name in names if VARIANTS[name].features}
    for key in read_settings(given):
        if key in ours:
            raise ConfigError(f"the benchmark sets {key} itself")
        if re.fullmatch(_UNUSED, key):
            print(f"{key} has no effect in this benchmark", file=sys.stderr)
        elif not any(re.fullmatch(pattern, key) for pattern in _READ):
            raise ConfigError(f"{key} has no effect in this benchmark; leave it out")


def _default_text(out: Path, train: TrainConfig) -> Path:
    """Python's own modules, or if a run would repeat those, torch's. The trainer's text is too short."""
    sources, file = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), out / "python.txt"
    if sum(path.stat().st_size for path in sources) < train.steps * train.global_batch_size * train.seq_len:
        sources, file = sorted(Path(torch.__file__).parent.rglob("*.py")), out / "torch.txt"
    if not file.exists():
        file.with_suffix(".partial").write_bytes(b"".join(path.read_bytes() for path in sources))
        file.with_suffix(".partial").replace(file)
    return file


def config_of(name: str, seed: int, settings: list[str], out: Path) -> Config:
    variant, train = VARIANTS[name], parse_config(settings).train
    data = [] if "data.path" in read_settings(settings) else [f"data.path={_default_text(out, train)}"]
    config = resolve_config([*settings, *data, *variant.settings.split(), f"train.seed={seed}"])
    for key in _NOT_IN_THE_TWIN if variant.torchao else ():
        if getattr(config.model, key):
            raise ConfigError(f"the variant {name!r} cannot have model.{key}")
    if variant.experts and config.model.init_from:
        raise ConfigError(f"the variant {name!r} cannot have model.init_from")
    return config
