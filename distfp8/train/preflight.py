"""Everything that can be refused before a rank starts.

launch/multinode.sh runs it as `python -m distfp8.train.preflight NNODES NPROC [CONFIG] [key=value ...]`.
"""

import os
import sys
from pathlib import Path

import torch

import distfp8
from distfp8.config_files import ConfigError
from distfp8.debug.sections import load_config
from distfp8.train.config.fp8 import build_recipe, debug_source
from distfp8.train.config.schema import CheckpointConfig, Config, DataConfig, ModelConfig
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import exit_status
from distfp8.train.model.rope import check_scaling
from distfp8.train.model.world import device_type
from distfp8.train.pretrained.stored_weights import StoredWeights
from distfp8.train.resolve import resolve_config
from distfp8.train.run.outputs import check_out_dir
from distfp8.train.run.resume import starting_point
from distfp8.train.run.tuning import checked_tuning, tuning_in_use
from distfp8.train.saved_runs import find_run, resumed_run


def _require_multiple(name: str, value: int, divisor_name: str, divisor: int, advice: str = "") -> None:
    if value % divisor:
        raise ConfigError(f"{name}={value} must be a multiple of {divisor_name}={divisor}{advice}")


def _check_model(model: ModelConfig) -> None:
    if not model.kv_channels:
        _require_multiple("model.hidden_size", model.hidden_size, "model.num_heads", model.num_heads)
    _require_multiple("model.num_heads", model.num_heads, "model.num_kv_heads", model.num_kv_heads)
    if model.head_dim % 2:
        width = "model.kv_channels" if model.kv_channels else "model.hidden_size / model.num_heads"
        raise ConfigError(f"RoPE needs an even {width}, not {model.head_dim}")
    if model.qkv_bias and model.qk_norm:
        raise ConfigError("set model.qkv_bias or model.qk_norm: no architecture of an export has both")
    check_scaling(model)


def check_layout(config: Config, ranks: int) -> None:
    model, train, tp = config.model, config.train, config.parallel.tp
    _check_model(model)
    if ranks % tp:
        raise ConfigError(f"parallel.tp={tp} must divide the number of ranks, which is {ranks}")
    _require_multiple("model.num_kv_heads", model.num_kv_heads, "parallel.tp", tp)
    _require_multiple("model.ffn_hidden_size", model.ffn_hidden_size, "parallel.tp", tp)
    rounded_up = model.vocab_size + -model.vocab_size % tp
    advice = f"; raise it to {rounded_up} (unused ids do no harm)"
    advice = "; choose another TP size for this model" if model.init_from else advice
    _require_multiple("model.vocab_size", model.vocab_size, "parallel.tp", tp, advice)
    if config.parallel.sequence_parallel:
        _require_multiple("train.seq_len", train.seq_len, "parallel.tp", tp, " under sequence parallelism")
    if train.global_batch_size % (ranks // tp):
        raise ConfigError(
            f"train.global_batch_size={train.global_batch_size} must be a multiple of the data-parallel "
            f"size, {ranks // tp} ({ranks} ranks at parallel.tp={tp})"
        )


def check_device(config: Config, local_ranks: int) -> None:
    if device_type(config) == "cpu":
        return
    if not torch.cuda.is_available():
        raise ConfigError("device=cuda, but torch sees no GPU")
    gpus = torch.cuda.device_count()
    if local_ranks > gpus:
        raise ConfigError(
            f"{local_ranks} ranks need a GPU each, but this machine has {gpus}; start fewer or set device=cpu"
        )
    # Without FP8 too, the norms and activations are kernels for these GPUs.
    if os.environ.get("DISTFP8_BACKEND") != "reference":
        available, reason = distfp8.is_fp8_available(return_reason=True)
        if not available:
            raise ConfigError(
                f"{reason}. Set DISTFP8_BACKEND=reference to emulate FP8 in PyTorch, which is slow."
            )


def _check_tuning(config: Config, local_ranks: int) -> None:
    if device_type(config) != "cuda":
        tuning_in_use(torch.device("cpu"))
    elif os.environ.get("DISTFP8_BACKEND") != "reference":
        for rank in range(local_ranks):
            checked_tuning(torch.device("cuda", rank))


def _check_needed_keys(config: Config) -> None:
    parallel = config.parallel
    for key in ("pipelined", "fp8_reduce_scatter"):
        if getattr(parallel, key) and not (parallel.tp > 1 and parallel.sequence_parallel):
            raise ConfigError(f"parallel.{key} needs parallel.tp above 1 and parallel.sequence_parallel=true")
    if parallel.fp8_reduce_scatter and config.fp8.recipe == "none":
        raise ConfigError("parallel.fp8_reduce_scatter has no effect with fp8.recipe=none; leave it out")
    if config.fp8.all_gather and not config.parallel.fsdp:
        raise ConfigError("fp8.all_gather needs parallel.fsdp=true: without it no weights are gathered")
    if not config.checkpoint.every and config.checkpoint != CheckpointConfig():
        raise ConfigError("checkpoint.keep has no effect with checkpoint.every=0; leave it out")
    if config.data.val_path and not config.eval.every:
        raise ConfigError("data.val_path has no effect with eval.every=0; leave it out")
    if config.data.val_path and config.data.val_fraction not in (0, DataConfig().val_fraction):
        raise ConfigError("data.val_fraction has no effect with a data.val_path; leave it out")


def _check_precision(config: Config) -> None:
    if config.train.params_dtype == "bf16" and config.train.dtype == "fp32":
        raise ConfigError("train.params_dtype=bf16 needs train.dtype=bf16 or auto")
    if config.train.params_dtype == "fp32" and not config.optim.master_weights:
        raise ConfigError("optim.master_weights=false needs train.params_dtype=bf16: fp32 is its own master")
    casts = config.fp8.all_gather if config.parallel.fsdp else config.fp8.recipe != "none"
    if config.optim.fp8_weights != "both" and not casts:
        raise ConfigError("optim.fp8_weights needs an fp8.recipe, and with parallel.fsdp also fp8.all_gather")


def _check_source(config: Config) -> None:
    """Downloads the weights, so that no rank waits for that inside a collective."""
    if (source := config.model.init_from) and not resumed_run(config) and not find_run(source):
        StoredWeights(source, config.model)


def _check_restarts(config: Config) -> None:
    # torchrun takes `--max-restarts` from the second variable too, and tells its ranks in the first.
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS") or os.environ.get("PET_MAX_RESTARTS") or "0"
    if restarts != "0" and not (config.out_dir and config.checkpoint.every):
        raise ConfigError("torchrun's --max-restarts needs out_dir and checkpoint.every, to resume from")


def preflight(config: Config, ranks: int, local_ranks: int) -> Corpus:
    """Raises ConfigError, or returns the corpus that it had to open."""
    check_layout(config, ranks)
    check_device(config, local_ranks)
    _check_tuning(config, local_ranks)
    build_recipe(config.fp8)
    _check_needed_keys(config)
    _check_precision(config)
    _check_restarts(config)
    if (source := debug_source(config)) is not None:
        load_config(source)
    if config.out_dir is not None:
        check_out_dir(config.out_dir)
    corpus = Corpus(config)
    if config.out_dir is not None:
        try:
            starting_point(Path(config.out_dir), config, corpus)
        except OSError as error:
            raise ConfigError(f"out_dir: cannot read {error.filename}: {error.strerror}") from None
    _check_source(config)
    return corpus


if __name__ == "__main__":
    nodes, per_node = map(int, sys.argv[1:3])
    sys.exit(exit_status(lambda: preflight(resolve_config(sys.argv[3:]), nodes * per_node, per_node)))
