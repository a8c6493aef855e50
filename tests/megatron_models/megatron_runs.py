"""What the ranks of test_megatron.py run. Only they import Megatron, which needs torch to be patched."""

import contextlib
import functools
import gc
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec_for_backend,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

import distfp8
import distfp8.megatron
import distfp8_kernels
import oracle
from distfp8 import debug
from distfp8.linear.state import named_linear_states
from layers import scales, uneven
from probes import Trace
from recipes import MAIN

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import megatron_gpt as example

gc.freeze()
UNPATCHED = (
    torch.cuda.current_device.__module__ == "torch.cuda" and torch.zeros.__class__ is torch.abs.__class__
)
SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128}


def nothing_was_patched():
    from megatron.core.transformer import transformer_block

    return UNPATCHED and transformer_block.te_checkpoint is None


@functools.lru_cache(maxsize=1)
def _lay_out(tp, pp):
    distfp8.megatron.run_on_cpu()
    parallel_state.destroy_model_parallel()
    # Megatron makes dozens of groups for each layout and leaves them. Each has a thread that polls.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    gc.collect()
    parallel_state.initialize_model_parallel(tp, pp)


def build(tp=1, pp=1, sp=False, recipe="none", spec="ours", seed=0, tied=False, **settings):
    _lay_out(tp, pp)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    config = example.make_config(tp, pp, sp, recipe, **settings)
    if spec == "stock":
        layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm)
        blocks = TransformerBlockSubmodules(
            [layer] * get_num_layers_to_build(config), layer.submodules.input_layernorm
        )
    else:
        blocks = distfp8.megatron.get_gpt_decoder_block_spec(config, fuse_layernorm=spec == "ours")
    return example.make_model(config, blocks, share_embeddings_and_output_weights=tied)


def losses(steps=3, shared=False, overlap=True, by_name=True, **options):
    """Unless `shared`, every data-parallel rank runs the whole batch, as one rank would."""
    model = build(**options)
    if by_name:
        example.draw_by_name(model)
    wrapped, optimizer = example.wrap(model, overlap)
    return [
        example.train_step(wrapped, optimizer, example.microbatches(step, shared)) for step in range(steps)
    ]


def counts(tp, pp, **settings):
    """Of the second step: weight casts for each weight, and launches of the scale update."""
    model = build(tp, pp, True, "delayed", **settings)
    wrapped, optimizer = example.wrap(model)
    example.train_step(wrapped, optimizer, example.microbatches(0))
    weights = {site.parameter().data_ptr(): 0 for _, site in named_linear_states(model)}
    with (
        mock.patch("distfp8_kernels.cast", wraps=distfp8_kernels.cast) as cast,
        mock.patch("distfp8_kernels.update_scales", wraps=distfp8_kernels.update_scales) as update,
    ):
        example.train_step(wrapped, optimizer, example.microbatches(1))
    for call in cast.call_args_list:
        if call.args[0].__class__ is torch.nn.Parameter:
            weights[call.args[0].data_ptr()] += 1
    return set(weights.values()), update.call_count


def scales_after_a_step(tp, pp, shared, **settings):
    model = build(tp, pp, True, "delayed", **settings)
    example.draw_by_name(model)
    wrapped, optimizer = example.wrap(model)
    example.train_step(wrapped, optimizer, example.microbatches(0, shared))
    found = {site.identity.name: scales(site.module()) for _, site in named_linear_states(model)}
    example.run_schedule(wrapped, example.microbatches(9, shared), forward_only=True)
    assert all(
        torch.equal(found[site.identity.name], scales(site.module()))
        for _, site in named_linear_states(model)
    )
    return found


def logged(folder):
    watch = {"enabled": True, "tensors": ["weight", "gradient"], "stats": ["l2_norm"]}
    selected = {"layer_numbers": ["1-3"]}
    config = {"late": {"enabled": True, "layers": selected, "transformer_engine": {"LogTensorStats": watch}}}
    wrapped, optimizer = example.wrap(build(2, 2, True, "delayed"))
    debug.initialize(config, log_dir=folder)
    example.train_step(wrapped, optimizer, example.microbatches(0))
    debug.step()
    debug.end_debug()


def layers_in_fp8():
    bf16 = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 2}
    model = build(2, 2, True, "tensorwise", **bf16)
    example.run_schedule(model, example.microbatches(0), forward_only=True)
    return {
        site.identity.name.split(".")[2] for _, site in named_linear_states(model) if site.recipe is not None
    }


def follows_the_oracle(recipe, name, **settings):
    """A layer by itself, with no schedule and no DDP."""
    _lay_out(1, 1)
    config = example.make_config(1, 1, False, recipe, **settings)
    layer = distfp8.megatron.ColumnParallelLinear(128, 32, config=config, init_method=config.init_method)
    expected = (
        oracle.Linear(oracle.Delayed, oracle.E4M3, margin=1, length=2) if name is None else MAIN[name][1]()
    )
    for size in (1, 4, 2, 1):
        x, dy = (size * uneven(6, 128)).requires_grad_(), uneven(6, 32)
        y, bias = layer(x)
        wanted = list(expected.step(x, layer.weight, layer.bias, dy))
        wanted[2] = wanted[2] if config.fp8_wgrad else dy.T @ x
        for ours, theirs in zip((y, *torch.autograd.grad(y, (x, layer.weight), dy)), wanted, strict=True):
            oracle.assert_close(ours, theirs)
        assert bias is None


def losses_after_an_abandoned_pass(**options):
    """The dropped model is collected on one rank only."""
    gc.collect()
    gc.disable()
    try:
        model = build(**options)
        model.cycle = [model]
        model.decoder.layers[0].mlp(torch.ones(4, 1, model.config.hidden_size))
        del model
        if dist.get_rank() == 0:
            gc.collect()
        return losses(**options)
    finally:
        gc.enable()


def multi_token_prediction(**recompute):
    _lay_out(1, 1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = example.make_config(1, 1, False, "tensorwise", mtp_num_layers=1, **SMALL, **recompute)
    blocks = distfp8.megatron.get_gpt_decoder_block_spec(config)
    mtp = get_gpt_mtp_block_spec_for_backend(config, blocks, distfp8.megatron.SpecProvider())
    model = example.make_model(config, blocks, mtp_block_spec=mtp)
    example.forward_step(iter(example.microbatches(0, False)), model)[0].mean().backward()
    return [p.grad for p in model.parameters()], [
        site.identity.name for _, site in named_linear_states(model.mtp)
    ]


def gathers_bytes():
    model = build(2, 1, True, "tensorwise", **SMALL)
    # In the first pass, the ranks also compare their settings.
    for _ in range(2):
        with Trace() as trace:
            model.decoder.layers[0].mlp(torch.ones(8, 2, 64, requires_grad=True))[0].sum().backward()
    return [call.dtype for call in trace.gathers()]


def _loss(model):
    return example.run_schedule(model, example.microbatches(5, shared=False), forward_only=True)


def save(folder, trains, **options):
    model = build(**options)
    if trains:
        example.train_step(*example.wrap(model), example.microbatches(0))
    if dist.get_rank() == 0:
        folder.mkdir()
    dist.barrier()
    with _daemons_may_fork():
        dist_checkpointing.save(model.sharded_state_dict(), str(folder))
    return _state(model)


def load(folder, **options):
    model = build(seed=7, **options)
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    return _state(model)


def _state(model):
    delayed = (site for _, site in named_linear_states(model) if site.scales.home is not None)
    found = {site.identity.name: scales(site.module()) for site in delayed}
    with distfp8.autocast(enabled=False):
        return _loss(model), found


@contextlib.contextmanager
def _daemons_may_fork():
    # Megatron writes from processes of its own, which a daemon such as this rank may not have.
    # Spawning them, as this rank was and as Megatron asks for its queue, would import torch in each.
    torch.multiprocessing.set_start_method("fork", force=True)
    fork = torch.multiprocessing.get_context("fork")
    with (
        mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False),
        mock.patch.object(torch.multiprocessing, "get_context", return_value=fork),
    ):
        yield


def shared_experts(sp, recipe):
    """The result and gradients of Megatron's overlapped calls, by our layers and by the stock ones."""
    _lay_out(2, 1)
    settings = {"moe_shared_expert_intermediate_size": 64, "moe_token_dispatcher_type": "alltoall"}
    config = example.make_config(2, 1, sp, "none", num_moe_experts=2, **settings, **SMALL)
    groups, x = ProcessGroupCollection.use_mpu_process_groups(), uneven(2, 8, 2, 64)
    x, results = x[parallel_state.get_tensor_model_parallel_rank() * sp], []
    for layers, overlaps in ((distfp8.megatron, True), (distfp8.megatron, False), (tensor_parallel, True)):
        torch.manual_seed(1)
        config.moe_shared_expert_overlap = overlaps
        parts = MLPSubmodules(linear_fc1=layers.ColumnParallelLinear, linear_fc2=layers.RowParallelLinear)
        with (
            mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, current_stream=mock.DEFAULT),
            mock.patch.object(torch.cuda, "stream", contextlib.nullcontext),
            # Without Transformer Engine, Megatron takes no config with both experts and FP8.
            distfp8.autocast(recipe != "none", recipe=MAIN.get(recipe, [None])[0]),
        ):
            mlp, given = SharedExpertMLP(config, parts, False, groups), x.clone().requires_grad_()
            y = _overlapped(mlp, given) if overlaps else mlp(given)
        results.append([y.detach(), *torch.autograd.grad(y.square().sum(), [given, *mlp.parameters()])])
    return results


def _overlapped(mlp, x):
    mlp.pre_forward_comm(x)
    mlp.linear_fc1_forward_and_act()
    mlp.linear_fc2_forward()
    mlp.post_forward_comm()
    return mlp.get_output()


def layer_spec_meets_its_config():
    def layer(number=1, **settings):
        config = example.make_config(1, 1, False, "none", **SMALL, **settings)
        return build_module(distfp8.megatron.get_gpt_layer_spec(), config=config, layer_number=number)

    _lay_out(1, 1)
    for asked in (True, False):
        assert ("self_attention.k_layernorm.weight" in layer(qk_layernorm=asked).state_dict()) == asked
    for option, value in (("num_moe_experts", 2), ("multi_latent_attention", True), ("qk_l2_norm", True)):
        with pytest.raises(ValueError, match=f"config.{option}"):
            layer(**{option: value})
    for pattern in (2, [1, 0]):
        assert layer(2, num_moe_experts=2, moe_layer_freq=pattern).mlp.linear_fc1.in_features == 64


def refusals():
    for option, value in [
        ("fp8_param", True),
        ("fp8_dot_product_attention", True),
        ("fp8_multi_head_attention", True),
        ("fp8_interval", 2),
        ("tp_comm_overlap", True),
    ]:
        with pytest.raises(ValueError, match=f"config.{option}"):
            build(recipe="delayed", **SMALL, **{option: value})
    with pytest.raises(ValueError, match=r"config\.fp8_quantizer_factory"):
        build(recipe="custom", fp8_quantizer_factory="a.b", **SMALL)
    with pytest.raises(ValueError, match=r"config\.num_moe_experts"):
        build(num_moe_experts=2, **SMALL)
    config = example.make_config(1, 1, False, "none")
    options = {"config": config, "init_method": config.init_method, "disable_grad_reduce": False}
    with pytest.raises(ValueError, match="is_expert"):
        distfp8.megatron.ColumnParallelLinear(4, 4, is_expert=True, **options)
    layer = distfp8.megatron.ColumnParallelLinear(4, 4, **options)
    layer.weight.__fsdp_param__ = True
    with pytest.raises(ValueError, match="use_megatron_fsdp"):
        layer(torch.ones(1, 4), weight=None)
    with pytest.warns(UserWarning, match="fp8_margin: no effect"):
        build(recipe="mxfp8", fp8_margin=1, **SMALL)
