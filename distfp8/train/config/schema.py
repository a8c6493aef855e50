"""Every setting of a training run. The defaults are the tiny model, which trains on a laptop."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple


class Range(NamedTuple):
    """The numbers that a key accepts: `low <= value < high`, in `words`."""

    words: str
    low: float
    high: float = float("inf")


Size = Annotated[int, Range("at least 1", 1)]
Count = Annotated[int, Range("between 0 and 2^63 - 1", 0, 2**63)]
Positive = Annotated[float, Range("above 0", 5e-324)]
NonNegative = Annotated[float, Range("at least 0", 0)]
Seconds = Annotated[float, Range("at least 1 and below 1e6 (seconds)", 1, 1e6)]
Fraction = Annotated[float, Range("at least 0 and below 1", 0, 1)]


@dataclass(frozen=True)
class ModelConfig:
    init_from: str | None = None
    vocab_size: Size = 256
    hidden_size: Size = 128
    ffn_hidden_size: Size = 384
    num_layers: Size = 2
    num_heads: Size = 8
    num_kv_heads: Size = 4
    # The width of a head. 0 is hidden_size / num_heads.
    kv_channels: Count = 0
    qkv_bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    norm_eps: Positive = 1e-5
    init_std: Positive = 0.02

    @property
    def head_dim(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_heads


@dataclass(frozen=True)
class ParallelConfig:
    tp: Size = 1
    sequence_parallel: bool = True
    fsdp: bool = False
    pipelined: bool = False
    fp8_reduce_scatter: bool = False
    timeout: Seconds = 600.0


@dataclass(frozen=True)
class Fp8Config:
    recipe: Literal["none", "delayed", "current", "rowwise", "blockwise", "mxfp8"] = "delayed"
    format: Literal["auto", "hybrid", "e4m3"] = "auto"
    # None, written `auto`, is the recipe's own default.
    power_of_two_scales: bool | None = None
    high_precision_wgrad: bool = False
    stochastic_wgrad: bool = False
    all_gather: bool = False
    cache_quantized_input: bool = False
    margin: Count = 0
    amax_history_len: Size = 1024
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    # A first scale of 1 would flush most gradients of a mean loss to zero.
    warm_start: bool = True


@dataclass(frozen=True)
class DataConfig:
    path: tuple[str, ...] = ()
    format: Literal["auto", "text", "npy", "uint8", "uint16", "uint32"] = "auto"
    tokenizer: str | None = None
    text_field: str | None = None
    val_path: tuple[str, ...] = ()
    val_fraction: Fraction = 0.05


@dataclass(frozen=True)
class TrainConfig:
    steps: Size = 100
    seq_len: Size = 64
    global_batch_size: Size = 16
    micro_batch_size: Size = 8
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    params_dtype: Literal["fp32", "bf16"] = "fp32"
    recompute: bool = False
    seed: Count = 0


@dataclass(frozen=True)
class OptimConfig:
    lr: Positive = 3e-3
    warmup_steps: Count = 10
    final_lr_ratio: NonNegative = 0.1
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    max_grad_norm: NonNegative = 1.0
    max_skipped_steps: Count = 10
    master_weights: bool = True
    moments: Literal["fp32", "bf16", "fp8"] = "fp32"
    fp8_weights: Literal["both", "rowwise"] = "both"


@dataclass(frozen=True)
class EvalConfig:
    every: Count = 50
    batches: Size = 4


@dataclass(frozen=True)
class CheckpointConfig:
    every: Count = 0
    keep: Count = 2


@dataclass(frozen=True)
class LogConfig:
    every: Size = 10


@dataclass(frozen=True)
class DebugConfig:
    config: str | None = "default"


@dataclass(frozen=True)
class Config:
    out_dir: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    model: ModelConfig = ModelConfig()
    parallel: ParallelConfig = ParallelConfig()
    fp8: Fp8Config = Fp8Config()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    debug: DebugConfig = DebugConfig()
