"""What the ranks of test_megatron.py run to check distfp8/megatron/patches.py."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models import backends
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import roll_tensor

import distfp8.megatron
from distfp8.megatron import patches
from megatron_runs import SMALL, batches, build, daemons_may_fork, example


def _start(**options):
    # The stock spec builds none of our layers.
    distfp8.megatron.apply_patches()
    model = build(**SMALL | options)
    return model.to(model.config.params_dtype), *example.wrap(model)


def _sharded(model, optimizer, kind, is_loading):
    metadata = {
        "distrib_optim_sharding_type": kind,
        "dp_cp_group": parallel_state.get_data_parallel_group(True),
    }
    weights = model.sharded_state_dict(metadata=metadata)
    moments = optimizer.sharded_state_dict(weights, is_loading=is_loading, metadata=metadata)
    return {"model": weights, "optimizer": moments}


def _train(wrapped, optimizer, steps):
    """The losses, and the steps that Adam has counted."""
    losses = [example.train_step(wrapped, optimizer, batches(step, True)[:1]) for step in steps]
    return losses, {
        int(state["step"]) for each in optimizer.chained_optimizers for state in each.optimizer.state.values()
    }


def train_and_save(folder, kind, **options):
    """Saves after two steps, and returns the next two."""
    model, wrapped, optimizer = _start(**options)
    _train(wrapped, optimizer, (0, 1))
    if dist.get_rank() == 0:
        folder.mkdir()
    dist.barrier()
    with daemons_may_fork():
        dist_checkpointing.save(_sharded(model, optimizer, kind, False), str(folder))
    return _train(wrapped, optimizer, (2, 3))


def resume(folder, kind, **options):
    model, wrapped, optimizer = _start(seed=7, **options)
    loaded = dist_checkpointing.load(_sharded(model, optimizer, kind, True), str(folder))
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return _train(wrapped, optimizer, (2, 3))


def _optimizer(folder):
    folder = Path(tempfile.mkdtemp(dir=folder)) / "step2"
    options = {"kind": "fully_reshardable", "num_layers": 1}
    assert train_and_save(folder, **options) == resume(folder, **options)


def _recompute(_):
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    example.forward_step(iter(batches(0)), build(recipe="tensorwise", **full, **SMALL))


def _norm(_):
    config = example.make_config(2, 1, True, "none")
    backends.WrappedTorchNorm(config, 8)


def _latent_attention(_):
    example.forward_step(iter(batches(0)), build(mla=True, normalization="LayerNorm", **SMALL))


def _multi_token_prediction(_):
    build(mtp_num_layers=1, **SMALL)


def _padded_documents(_):
    ends, padded = torch.tensor([0, 2, 5]), torch.tensor([0, 4, 8])
    packing = PackedSeqParams("thd", ends, ends, padded, padded)
    rolled, _ = roll_tensor(torch.tensor([[1, 2, 0, 0, 3, 4, 5, 0]]), packed_seq_params=packing)
    assert rolled.tolist() == [[2, 0, 0, 0, 4, 5, 0, 0]]


def _experts(_):
    options = {"num_moe_experts": 2, "moe_shared_expert_intermediate_size": 32, "num_layers": 1}
    example.forward_step(iter(batches(0)), build(recipe="blockwise", **SMALL | options))


# What fails without each.
NEEDED_BY = {
    "te_checkpoint": _recompute,
    "__new__": _norm,
    "HAVE_TE": _latent_attention,
    "QuantizedTensor": _latent_attention,
    "is_inference_column_parallel_linear": _multi_token_prediction,
    "_roll_tensor_packed_seq": _padded_documents,
    "is_te_min_version": _experts,
    "te_general_gemm": _experts,
    "state_dict": _optimizer,
    "load_state_dict": _optimizer,
    "_set_main_param_and_optimizer_states": _optimizer,
}


def idle_patches(folder):
    """Those that this version of Megatron works without."""
    build(**SMALL)
    for use in dict.fromkeys(NEEDED_BY.values()):
        use(folder)
    idle = set()
    for name in {name for _, name in patches.replaced()}:
        use = NEEDED_BY[name]
        with contextlib.ExitStack() as undone:
            for (owner, attribute), original in patches.replaced().items():
                if attribute == name:
                    undone.enter_context(mock.patch.object(owner, name, original))
                    if name == "te_general_gemm":
                        undone.callback(setattr, owner, name, None)
                        delattr(owner, name)
            with contextlib.suppress(Exception):
                use(folder)
                idle.add(name)
    return idle
