"""What the ranks of test_megatron.py run for mixtures of experts."""

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

import distfp8.megatron
import oracle
from distfp8.linear.state import named_linear_states
from layers import uneven
from megatron_runs import SMALL, batches, build, daemons_may_fork, example
from probes import Trace, kernel_calls

TINY = SMALL | {"num_layers": 1, "num_moe_experts": 4}


def against_sequential_experts(**settings):
    """Megatron's own experts, with the same weights."""
    distfp8.megatron.apply_patches()
    ours, stock = (build(spec=spec, **TINY | settings).decoder.layers[0].mlp for spec in ("ours", "stock"))
    for expert in stock.experts.local_experts:
        # Else Megatron adds the bias in place to a view, which torch refuses.
        expert.linear_fc2.explicit_expert_comm = True
    with torch.no_grad():
        stock.router.load_state_dict(ours.router.state_dict())
        pairs = [
            (parameter, index, stock.experts.local_experts[index].get_parameter(name))
            for name, parameter in ours.experts.named_parameters()
            for index in range(4)
        ]
        for parameter, index, theirs in pairs:
            theirs.copy_(parameter[index].normal_(std=0.1))
    x, results = uneven(9, 2, 64).requires_grad_(), []
    for layer in (ours, stock):
        y = layer(x)[0]
        y.square().sum().backward()
        results.append([y, x.grad.clone(), layer.router.weight.grad])
        x.grad = None
    for a, b in [*zip(*results, strict=True), *((p.grad[index], theirs.grad) for p, index, theirs in pairs)]:
        oracle.assert_close(a, b)


def layers_in_fp8(**options):
    model = build(**options)
    example.forward_step(iter(batches(0)), model)
    return [state.identity.name for _, state in named_linear_states(model) if state.recipe is not None]


def dispatched(spec, **options):
    """Two microbatches in flight: results, bytes of the all-to-alls, and casts of a pass without wgrad."""
    wide = {"hidden_size": 256, "params_dtype": torch.bfloat16, "bf16": True}
    model = build(spec=spec, **TINY | wide | options)
    example.draw_by_name(model)
    layer = model.decoder.layers[0].mlp
    torch.manual_seed(torch.distributed.get_rank())
    inputs = [uneven(length, 1, 256).bfloat16().requires_grad_() for length in (24, 40)]
    with Trace() as trace:
        outputs = [layer(x)[0] for x in inputs]
        for y in outputs:
            y.backward(uneven(*y.shape).bfloat16())
    sent = sum(call.numel * call.dtype.itemsize for call in trace.collectives if "alltoall" in call.name)
    results = [*outputs, *(x.grad for x in inputs), layer.router.weight.grad]
    wgrads = [parameter.grad for parameter in layer.experts.parameters()]
    layer.requires_grad_(False)
    with kernel_calls() as calls:
        layer(inputs[0])[0].sum().backward()
    return [each.detach() for each in results], wgrads, sent, calls["cast_groups"]


def scales_by_expert(model):
    found = {}
    for _, state in named_linear_states(model):
        if state.identity.experts is not None and state.scales.home is not None:
            meta, indices = state.module().fp8_meta, state.identity.experts.indices
            values = torch.cat(
                [meta[name].scale.view(len(indices), -1) for name in ("scaling_fwd", "scaling_bwd")], 1
            )
            found |= {
                (state.identity.name, index): row.tolist() for index, row in zip(indices, values, strict=True)
            }
    return found


def _state(model):
    with distfp8.autocast(enabled=False):
        return example.run_schedule(model, batches(5), forward_only=True), scales_by_expert(model)


def _sharded(model, singleton):
    replicas = parallel_state.get_data_parallel_group(True)
    return model.sharded_state_dict(metadata={"singleton_local_shards": singleton, "dp_cp_group": replicas})


def save(folder, singleton, **options):
    distfp8.megatron.apply_patches()
    model = build(**TINY | options)
    example.train_step(*example.wrap(model), batches(0, True))
    folder.mkdir(exist_ok=True)
    torch.distributed.barrier()
    with daemons_may_fork():
        dist_checkpointing.save(_sharded(model, singleton), str(folder))
    return _state(model)


def load(folder, singleton, **options):
    distfp8.megatron.apply_patches()
    model = build(seed=7, **TINY | options)
    model.load_state_dict(dist_checkpointing.load(_sharded(model, singleton), str(folder)))
    return _state(model)


def refusals():
    dispatch = {"spec": "fp8 dispatch", "recipe": "blockwise"}
    recompute = {
        "recompute_granularity": "selective",
        "recompute_modules": ["moe_act"],
        "moe_grouped_gemm": True,
    }
    for options, cause in [
        (dispatch | {"recipe": "delayed"}, "fp8_dispatch needs config.fp8_recipe='blockwise' or 'mxfp8'"),
        (dispatch | {"moe_token_dispatcher_type": "allgather"}, "needs config.moe_token_dispatcher_type"),
        (dispatch | {"num_moe_experts": None}, "needs config.num_moe_experts"),
        (dispatch | {"moe_apply_probs_on_input": True}, "needs config.moe_apply_probs_on_input=False"),
        (recompute, "'moe_act' in config.recompute_modules"),
        ({"moe_layer_freq": [0, 1]}, "moe_layer_freq has 2 entries"),
        ({"spec": "moe_layer_spec", "moe_layer_freq": [0]}, r"get_gpt_layer_spec\(experts=False\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build(**TINY | options)


def one_sided(spec, **options):
    """The router sends every token to the first two experts. Returns the output and all gradients."""
    biased = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    model = build(spec=spec, **TINY | biased | options)
    example.draw_by_name(model)
    layer = model.decoder.layers[0].mlp
    layer.router.expert_bias[:2] = 9
    torch.manual_seed(torch.distributed.get_rank())
    x = uneven(24, 1, 64).requires_grad_()
    y = layer(x)[0]
    y.backward(uneven(*y.shape))
    return [y.detach(), x.grad, layer.router.weight.grad, *(p.grad for p in layer.experts.parameters())]


def squared_norm_of_ones(**layout):
    """With the number of parameters that this rank holds."""
    model = build(**TINY | {"num_layers": 2, "moe_token_dispatcher_type": "alltoall"} | layout)
    for parameter in model.parameters():
        parameter.main_grad = torch.ones_like(parameter)
    stages = parallel_state.get_pipeline_model_parallel_group()
    norm = distfp8.clip_grad_norm_(model, float("inf"), pp_group=stages)
    return round(norm.item() ** 2), sum(parameter.numel() for parameter in model.parameters())
