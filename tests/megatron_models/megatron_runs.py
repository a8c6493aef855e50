"""What the ranks of test_megatron.py run. Only they import Megatron, which needs torch to be patched."""

import contextlib
import functools
import gc
import itertools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import activations, dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
    get_gpt_mtp_block_spec_for_backend,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import build_module, import_module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

import distfp8
import distfp8.megatron
import distfp8_kernels
import oracle
from distfp8 import debug
from distfp8.linear.state import named_linear_states
from distfp8.megatron import patches
from layers import scales, uneven
from probes import Trace, kernel_calls
from recipes import MAIN

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import megatron_gpt as example

gc.freeze()
UNPATCHED = (
    torch.cuda.current_device.__module__ == "torch.cuda" and torch.zeros.__class__ is torch.abs.__class__
)
SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128}
SPECS = {
    "ours": {},
    "fp8 dispatch": {"fp8_dispatch": True},
    "their attention": {"core_attention": DotProductAttention},
    "unfused": {"fuse_layernorm": False, "core_attention": DotProductAttention},
}


def nothing_was_patched():
    from megatron.core.transformer import transformer_block

    return (
        UNPATCHED and transformer_block.te_checkpoint is None and not patches.replaced.cache_info().currsize
    )


def location():
    return Path(parallel_state.__file__)


@functools.lru_cache(maxsize=1)
def _lay_out(tp, pp, cp, ep, etp):
    distfp8.megatron.run_on_cpu()
    parallel_state.destroy_model_parallel()
    # Megatron makes dozens of groups for each layout and leaves them. Each has a thread that polls.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    gc.collect()
    parallel_state.initialize_model_parallel(
        tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
    )


def lay_out(tp, pp, cp, ep=1, etp=None):
    _lay_out(tp, pp, cp, ep, etp or tp)


def build(tp=1, pp=1, sp=False, recipe="none", spec="ours", seed=0, tied=False, cp=1, rope=False, **settings):
    lay_out(
        tp, pp, cp, settings.get("expert_model_parallel_size", 1), settings.get("expert_tensor_parallel_size")
    )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    config = example.make_config(tp, pp, sp, recipe, cp, **settings)
    options = {"share_embeddings_and_output_weights": tied}
    options |= {"position_embedding_type": "rope"} if rope else {}
    if spec == "hybrid":
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        pattern = "*+"[config.multi_latent_attention] + "-E"[bool(config.num_moe_experts)]
        pattern *= config.num_layers // 2
        stack = distfp8.megatron.get_hybrid_stack_spec(config)
        return HybridModel(config, stack, example.VOCABULARY, example.LENGTH, pattern, **options)
    mtp = distfp8.megatron.get_gpt_mtp_block_spec(config)
    if spec == "stock":
        layer = get_gpt_layer_local_spec(config.num_moe_experts, False, config.qk_layernorm)
        blocks = TransformerBlockSubmodules(
            [layer] * get_num_layers_to_build(config), layer.submodules.input_layernorm
        )
    elif spec in SPECS:
        blocks = distfp8.megatron.get_gpt_decoder_block_spec(config, **SPECS[spec])
    else:
        # What pretrain_gpt.py does with --spec and --transformer-impl local.
        blocks = import_module(["distfp8.megatron", spec])
        mtp = mtp and get_gpt_mtp_block_spec(config, blocks, use_transformer_engine=False)
    return example.make_model(config, blocks, mtp_block_spec=mtp, **options)


def batches(step, shared=False, packed=False):
    """Unless `shared`, every data-parallel rank runs the whole batch, as one rank would."""
    return example.microbatches(step, shared, packed)[:2]


def losses(steps=3, shared=False, overlap=True, by_name=True, packed=False, **options):
    model = build(**options)
    if by_name:
        example.draw_by_name(model)
    wrapped, optimizer = example.wrap(model, overlap)
    return [example.train_step(wrapped, optimizer, batches(step, shared, packed)) for step in range(steps)]


def losses_of_the_example(**options):
    with mock.patch(f"{__name__}.batches", example.microbatches):
        return losses(**options)


def losses_and_gradients(packed=False, **options):
    """Adam hides a gradient's size, so this also returns the rank's share of each one's squared norm."""
    model = build(**options)
    example.draw_by_name(model)
    wrapped, optimizer = example.wrap(model)
    found, squares = [example.run_schedule(wrapped, batches(0, True, packed))], {}
    for shards, (name, parameter) in itertools.product(
        optimizer.chained_optimizers, model.named_parameters()
    ):
        if parameter in shards.model_param_gbuf_map:
            ours = shards._get_model_param_range_map(parameter)["param"]
            is_split = getattr(parameter, "tensor_model_parallel", False)
            square = parameter.main_grad.flatten()[ours.start : ours.end].double().square().sum()
            squares[name] = float(square) / (1 if is_split else model.config.tensor_model_parallel_size)
    optimizer.step()
    found += [example.train_step(wrapped, optimizer, batches(step, True, packed)) for step in (1, 2)]
    in_fp8 = {site.identity.name for _, site in named_linear_states(model) if site.recipe is not None}
    return found, squares, in_fp8


def counts(tp, pp, **settings):
    """Of the second step: weight casts for each weight, and launches of the scale update."""
    model = build(tp, pp, True, "delayed", **settings)
    wrapped, optimizer = example.wrap(model)
    example.train_step(wrapped, optimizer, batches(0, True))
    weights = {site.parameter().data_ptr(): 0 for _, site in named_linear_states(model)}
    with (
        mock.patch("distfp8_kernels.cast", wraps=distfp8_kernels.cast) as cast,
        mock.patch("distfp8_kernels.update_scales", wraps=distfp8_kernels.update_scales) as update,
    ):
        example.train_step(wrapped, optimizer, batches(1, True))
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
    example.run_schedule(wrapped, batches(9, shared), forward_only=True)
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
    example.train_step(wrapped, optimizer, batches(0, True))
    debug.step()
    debug.end_debug()


def layers_in_fp8():
    bf16 = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 2}
    model = build(2, 2, True, "tensorwise", **bf16)
    example.run_schedule(model, batches(0), forward_only=True)
    return {
        site.identity.name.split(".")[2] for _, site in named_linear_states(model) if site.recipe is not None
    }


def follows_the_oracle(recipe, name, **settings):
    """A layer by itself, with no schedule and no DDP."""
    lay_out(1, 1, 1)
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
    lay_out(1, 1, 1)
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
    return example.run_schedule(model, batches(5), forward_only=True)


def save(folder, trains, **options):
    model = build(**options)
    if trains:
        example.train_step(*example.wrap(model), batches(0, True))
    if dist.get_rank() == 0:
        folder.mkdir()
    dist.barrier()
    with daemons_may_fork():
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
def daemons_may_fork():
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
    lay_out(2, 1, 1)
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
    def layer(number=1, spec=distfp8.megatron.gpt_layer_spec, **settings):
        config = example.make_config(1, 1, False, "none", **SMALL, **settings)
        return build_module(spec, config=config, layer_number=number)

    lay_out(1, 1, 1)
    for asked in (True, False):
        assert ("self_attention.k_layernorm.weight" in layer(qk_layernorm=asked).state_dict()) == asked
    latent = {"spec": distfp8.megatron.mla_layer_spec}
    assert "self_attention.kv_layernorm.weight" in layer(mla=True, **latent).state_dict()
    for option, settings in [
        ("num_moe_experts", {"num_moe_experts": 2}),
        ("qk_l2_norm", {"qk_l2_norm": True}),
        ("multi_latent_attention", {"mla": True}),
    ]:
        with pytest.raises(ValueError, match=f"config.{option}"):
            layer(**settings)
    # The newest version objects before we can.
    with pytest.raises(ValueError, match="qk_layernorm"):
        layer(mla=True, qk_layernorm=False, **latent)
    for pattern in (2, [1, 0]):
        assert layer(2, num_moe_experts=2, moe_layer_freq=pattern).mlp.linear_fc1.in_features == 64


def wide_tiles(role):
    return None if role.name.endswith("linear_proj") else distfp8.Quantizer(block_shape=(1, 64))


def casts_of_a_custom_recipe():
    model = build(recipe="custom", fp8_quantizer_factory=f"{__name__}.wide_tiles", **SMALL)
    with kernel_calls() as calls:
        example.forward_step(iter(batches(0)), model)
    return dict(calls)


def delayed_weight_gradients():
    found = []
    for delays in (False, True):
        torch.manual_seed(0)
        lay_out(1, 1, 1)
        config = example.make_config(1, 1, False, "tensorwise", mla=True, **SMALL)
        # Megatron's constructor allows it only in the schedule that overlaps experts.
        config.delay_wgrad_compute = delays
        layer = build_module(distfp8.megatron.mla_layer_spec, config=config, layer_number=1)
        layer(uneven(8, 2, 64).requires_grad_(), None)[0].square().sum().backward()
        assert all((each.grad is None) == (delays and each.dim() == 2) for each in layer.parameters())
        layer.mlp.backward_dw()
        layer.self_attention.backward_dw()
        found.append([each.grad for each in layer.parameters()])
    assert all(map(torch.equal, *found))


def the_fused_mlp_is_megatrons():
    """Returns the activations that ran fused."""
    lay_out(1, 1, 1)
    cases = {
        name: {"activation_func": function, "gated_linear_unit": is_gated}
        for name, function, is_gated in [
            ("swiglu", F.silu, True),
            ("relu", F.relu, False),
            ("squared relu", activations.squared_relu, False),
            ("fast gelu", activations.fast_gelu, False),
            ("quick geglu", activations.quick_gelu, True),
            ("erf gelu", F.gelu, False),
        ]
    }
    cases["tanh gelu"] = cases["erf gelu"] | {"bias_activation_fusion": True}
    cases["clamped"] = cases["quick geglu"] | {"activation_func_clamp_value": 0.1}
    cases["offset"] = {"glu_linear_offset": 1.0}
    fused, x = set(), uneven(8, 2, 64).requires_grad_()
    for name, settings in cases.items():
        config = example.make_config(1, 1, False, "none", add_bias_linear=True, **SMALL, **settings)
        config.init_method = torch.nn.init.xavier_normal_
        mlp = build_module(distfp8.megatron.gpt_layer_spec, config=config, layer_number=1).mlp
        torch.nn.init.normal_(mlp.linear_fc1.bias)
        with mock.patch.object(MLP, "forward", autospec=True, side_effect=MLP.forward) as unfused:
            ours = sum(mlp(x))
            fused |= set() if unfused.called else {name}
        # A hook must see its layer's call, so this is Megatron's forward.
        mlp.linear_fc1.register_forward_hook(hook := mock.Mock(return_value=None))
        results = [
            (y, *torch.autograd.grad(y.square().sum(), [x, *mlp.parameters()])) for y in (ours, sum(mlp(x)))
        ]
        assert hook.called
        for each, theirs in zip(*results, strict=True):
            oracle.assert_close(each, theirs)
    return fused


def losses_with_overlapped_gathers(overlaps):
    """The fused MLP calls no linear layer, but DDP waits for their weights in those calls."""
    options = {"overlap_param_gather": overlaps, "bucket_size": 1000}
    settings = functools.partial(example.DistributedDataParallelConfig, **options)
    with mock.patch.object(example, "DistributedDataParallelConfig", settings):
        return losses(tp=2, sp=True, recipe="delayed", shared=True, **SMALL)


def refusals():
    for option, value in [
        ("fp8_param", True),
        ("fp8_dot_product_attention", True),
        ("fp8_multi_head_attention", True),
        ("fp8_interval", 2),
        ("tp_comm_overlap", True),
        ("log_max_attention_logit", True),
    ]:
        with pytest.raises(ValueError, match=f"config.{option}"):
            build(recipe="delayed", **SMALL, **{option: value})
    with pytest.raises(ValueError, match="inside quantized_model_init"), distfp8.quantized_model_init():
        build(recipe="delayed", **SMALL)
    with pytest.raises(ValueError, match=r"config\.fp8_quantizer_factory"):
        build(recipe="custom", fp8_quantizer_factory="a.b", **SMALL)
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
