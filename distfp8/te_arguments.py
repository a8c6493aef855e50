"""Transformer Engine's arguments for what distfp8 does not do. A value that asks for nothing is accepted."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    # The values that ask for nothing. None if no value asks for anything.
    harmless: tuple[Any, ...] | None
    instead: str = ""


_HINT = Unsupported(None)
_OVERLAP = Unsupported((False,), "Call set_tp_communication(model, pipelined=True).")
OVERLAP_KINDS = ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad")

# docs/migrating.md lists these.
ARGUMENTS = {
    **dict.fromkeys(("ub_tp_comm_overlap", *OVERLAP_KINDS), _OVERLAP),
    **dict.fromkeys(
        (
            "ub_name",
            "seq_length",
            "micro_batch_size",
            "fast_zero_fill",
            "pad_between_seqs",
            "use_grouped_tensor",
        ),
        _HINT,
    ),
    # Each counts only with an argument that is refused.
    **dict.fromkeys(("enc_dec_attn_mask_type", "qkv_interleave_dim", "thd_attention_policy_dispatch"), _HINT),
    **dict.fromkeys(
        ("fp8_output", "fp8_grad", "save_original_input", "return_max_logit", "bf16_backward"),
        Unsupported((False,)),
    ),
    **dict.fromkeys(
        (
            "symmetric_ar_type",
            "activation_params",
            "inference_params",
            "encoder_output",
            "enc_dec_attn_mask",
            "enc_dec_window_size",
            "core_attention_bias",
            "alibi_slopes",
            "bottom_right_diagonal",
            "enc_dec_bottom_right_diagonal",
            "backward_override",
            "score_mod",
            "score_mod_bprop",
            "score_mod_tensors",
            "score_mod_bprop_tensors",
            "thd_attention_policies",
            "qkv_layer",
            "kv_layer",
            "out",
            "dgrad_out",
        ),
        Unsupported((None,)),
    ),
    "core_attention_bias_type": Unsupported(("no_bias",)),
    "softmax_type": Unsupported(("vanilla",)),
    "softcap": Unsupported((0.0, 0, None)),
    "num_splits": Unsupported((1, None)),
    "interval": Unsupported((1,), "Scales are updated in every step."),
    "override_linear_precision": Unsupported(((False, False, False),), "Use the debugger's DisableFP8GEMM."),
}


def check(owner: object, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in ARGUMENTS:
            raise TypeError(f"{type(owner).__name__} got an unexpected keyword argument {name!r}")
        harmless, instead = ARGUMENTS[name]
        if harmless is not None and not any(
            isinstance(value, type(each)) and value == each for each in harmless
        ):
            problem = f"distfp8 supports {name} only as {harmless[0]!r}"
            raise ValueError(f"{type(owner).__name__}: {problem}. {instead}".rstrip())
