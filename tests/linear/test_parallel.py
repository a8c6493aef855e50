"""Tensor, sequence and data parallelism, on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import MODES, RECIPES, Sharding, scales, step, tolerance, uneven
from probes import Trace, launches, saved_tensors
from ranks import grid


def _matches_the_oracle(tp, mode, sp, name, device="cpu"):
    sharding, (recipe, make_oracle) = Sharding(mode, sp, grid(tp)[0]), RECIPES[name]
    weight, bias = uneven(40, 64).to(device) / 50, torch.randn(40).to(device)
    layer, expected_layer = sharding.layer(weight, bias), make_oracle()
    for size in (1, 9, 0.1):
        x, dy = uneven(12, 3, 64).to(device) * size, uneven(12, 3, 40).to(device) / size
        sharding.check(layer, x, dy, recipe, expected_layer.step(x, weight, bias, dy), tolerance(device))
        oracle.assert_close(layer.bias.grad, sharding.bias(dy.sum((0, 1))))


@pytest.mark.parametrize(
    ("tp", "name"),
    [(1, "delayed"), (2, "delayed"), (2, "current"), (4, "current"), (4, "delayed most recent, warm")],
)
@pytest.mark.parametrize(("mode", "sp"), MODES)
def test_matches_the_oracle(ranks, tp, mode, sp, name):
    ranks(4).run(_matches_the_oracle, tp, mode, sp, name)


def _on_the_triton_kernels(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFP8_BACKEND", "triton")
        for mode, sp, name in (
            ("column", False, "current"),
            ("column", True, "delayed"),
            ("row", False, "delayed"),
            ("row", True, "current"),
        ):
            _matches_the_oracle(2, mode, sp, name, device)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_two_ranks_share_a_device(ranks, device, request):
    if device == "cpu":
        request.getfixturevalue("triton_backend")
    ranks(2).run(_on_the_triton_kernels, device)


def _high_precision(mode, sp):
    sharding, weight, bias = Sharding(mode, sp, grid(2)[0]), torch.randn(40, 64), torch.randn(40)
    x, dy = torch.randn(12, 64), torch.randn(12, 40)
    sharding.check(sharding.layer(weight, bias), x, dy, None, (x @ weight.T + bias, dy @ weight, dy.T @ x))


@pytest.mark.parametrize(("mode", "sp"), MODES)
def test_high_precision(ranks, mode, sp):
    ranks(2).run(_high_precision, mode, sp)


def _bytes_are_slices(tp, mode, sp, name):
    sharding, (recipe, make_oracle) = Sharding(mode, sp, grid(tp)[0]), RECIPES[name]
    weight, x, dy = uneven(64, 128), uneven(64, 128), uneven(64, 64)
    layer, expected = sharding.layer(weight), make_oracle()
    step(layer, sharding.input(x), sharding.output(dy), recipe)
    expected.step(x, weight, None, dy)
    with saved_tensors() as saved, Trace() as trace:
        step(layer, sharding.input(x), sharding.output(dy), recipe)
    x_bytes, _, weight_bytes, _ = (tensor.view(torch.uint8) for tensor in saved)
    gathers_input = (mode, sp) == ("column", True)
    whole = oracle.encode(x, expected.activation.scale(x), oracle.E4M3)
    assert torch.equal(x_bytes if gathers_input else x_bytes.t(), sharding.input(whole))
    whole = oracle.encode(weight, expected.weight.scale(weight), oracle.E4M3)
    assert torch.equal(weight_bytes.t(), sharding.weight(whole))
    gathered = [x.numel()] * 2 if gathers_input else [dy.numel()] if (mode, sp) == ("row", True) else []
    assert [(call.dtype, call.numel) for call in trace.gathers()] == [(torch.uint8, n) for n in gathered]


@pytest.mark.parametrize(("tp", "name"), [(2, "delayed"), (4, "current")])
@pytest.mark.parametrize(("mode", "sp"), MODES)
def test_bytes_are_slices_and_travel_and_are_saved_as_bytes(ranks, tp, mode, sp, name):
    ranks(4).run(_bytes_are_slices, tp, mode, sp, name)


def _initialization(tp, mode):
    torch.manual_seed(5)
    whole, after = distfp8.Linear(64, 40).weight, torch.rand(1)
    sharding = Sharding(mode, True, grid(tp)[0])
    for group_comes in ({"tp_group": sharding.group}, {"tp_size": tp}):
        torch.manual_seed(5)
        layer = distfp8.Linear(64, 40, parallel_mode=mode, sequence_parallel=True, **group_comes)
        layer.set_tensor_parallel_group(sharding.group)
        assert torch.equal(layer.weight, sharding.weight(whole)) and torch.rand(1) == after
    names = ("tensor_model_parallel", "partition_dim", "partition_stride", "sequence_parallel")
    return [[getattr(parameter, name) for name in names] for parameter in copy.deepcopy(layer).parameters()]


@pytest.mark.parametrize(
    ("mode", "attributes"),
    [
        ("column", [[True, 0, 1, False], [True, 0, 1, False]]),
        ("row", [[True, 1, 1, False], [False, -1, 1, True]]),
        (None, [[False, -1, 1, True], [False, -1, 1, True]]),
    ],
)
@pytest.mark.parametrize("tp", [2, 4])
def test_initialization_and_attributes(ranks, tp, mode, attributes):
    assert ranks(4).run(_initialization, tp, mode) == [attributes] * 4


def mlp(blocks, group, **options):
    modes = ["column", "row"] * blocks
    layers = (
        distfp8.Linear(32, 32, parallel_mode=m, tp_group=group, sequence_parallel=True, **options)
        for m in modes
    )
    return torch.nn.Sequential(*layers)


def _amax_collectives(blocks, recipe, with_group):
    model, counts = mlp(blocks, grid(2)[0]), []
    for _ in range(2):
        with (
            Trace() as forward,
            distfp8.autocast(recipe=recipe, amax_reduction_group=with_group and dist.group.WORLD),
        ):
            y = model(torch.randn(8, 32))
        with Trace() as backward:
            y.sum().backward()
        counts = [
            sum("allreduce" in call.name for call in trace.collectives) for trace in (forward, backward)
        ]
    assert "_local_scalar_dense" not in forward.work + backward.work
    assert len(forward.gathers()) == blocks
    return counts


@pytest.mark.parametrize("with_group", [None, True])
@pytest.mark.parametrize("blocks", [1, 3])
def test_amax_collectives(ranks, blocks, with_group):
    assert ranks(4).run(_amax_collectives, blocks, DelayedScaling(), with_group) == [[1, 1]] * 4
    assert (
        ranks(4).run(_amax_collectives, blocks, Float8CurrentScaling(), with_group) == [[2 * blocks] * 2] * 4
    )


def _amax_group(name, which, mode):
    (tp_group, dp_group), (recipe, make_oracle) = grid(2), RECIPES[name]
    sharding, weight, expected_layer = Sharding(mode, True, tp_group), uneven(40, 64), make_oracle()
    layer, group = sharding.layer(weight), dp_group if which == "data" else dist.group.WORLD
    for _ in range(3):
        x, dy = uneven(2, 12, 64), uneven(2, 12, 40)
        x[:, 6:] *= 100
        expected, replica = expected_layer.step(x, weight, None, dy), dp_group.rank()
        y, dx, _ = step(layer, sharding.input(x[replica]), sharding.output(dy[replica]), recipe, group)
        oracle.assert_close(y, sharding.output(expected[0][replica]))
        oracle.assert_close(dx, sharding.input(expected[1][replica]))


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("which", ["data", "world"])
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_the_amax_group_adds_to_the_tp_group(ranks, name, which, mode):
    ranks(4).run(_amax_group, name, which, mode)


def _local_amax(recipe):
    sharding, weight, x = Sharding("column", True, grid(2)[0]), uneven(40, 64), uneven(12, 64)
    layer = sharding.layer(weight)
    for _ in range(2):
        y = step(layer, sharding.input(x), torch.ones(12, 20), recipe)[0]
    oracle.assert_close(
        y, oracle.Current(oracle.E4M3)(x) @ oracle.Current(oracle.E4M3)(sharding.weight(weight)).T
    )


@pytest.mark.parametrize(
    "recipe", [DelayedScaling(reduce_amax=False), Float8CurrentScaling(reduce_amax=False)]
)
def test_without_reduce_amax_only_gathered_tensors_share_a_scale(ranks, recipe):
    ranks(2).run(_local_amax, recipe)


def _skipping(plans, recipe, private_copy=False):
    """`plans[step][rank]` names the layers that run."""
    rank = dist.get_rank()
    private = [distfp8.Linear(16, 16) for _ in range(private_copy and rank == 0)]
    layers = {name: distfp8.Linear(16, 16, name=None if private_copy else name) for name in "ABC"}
    for index, plan in enumerate(plans):
        x = torch.full((0 if plan[rank].endswith("0") else 4, 16), 1.0 + rank + index)
        with distfp8.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
            loss = sum(layers[name](x * ord(name)).sum() for name in plan[rank].rstrip("0"))
        loss.backward()
        private += [copy.deepcopy(layers["A"]) for _ in range(private_copy and rank == 0)]
    return {name: scales(layer) for name, layer in layers.items()}


@pytest.mark.parametrize(
    "plans",
    [
        [("ABC", "AC")],
        [("ABC", "AC"), ("ABC", "ABC")],
        [("A", "A"), ("A", "A"), ("AB", "AC"), ("CBA", "B")],
        [("AB", "C"), ("C", "AB")],
        [("ABC", "ABC0"), ("ABC0", "ABC")],
    ],
    ids=["skipped", "joined later", "started late", "disjoint", "no rows"],
)
@pytest.mark.parametrize("warm_start", [False, True])
def test_data_parallel_ranks_may_skip_layers(ranks, plans, warm_start):
    first, second = ranks(2).run(_skipping, plans, DelayedScaling(warm_start=warm_start))
    for name in "ABC":
        assert torch.equal(first[name], second[name])
        runs = [
            (i, r) for i, plan in enumerate(plans) for r in (0, 1) if name in plan[r] and "0" not in plan[r]
        ]
        assert first[name][0] == oracle.scale_for(max(1 + i + r for i, r in runs) * ord(name), oracle.E4M3)


def test_one_rank_may_keep_layers_of_its_own(ranks):
    first, second = ranks(2).run(_skipping, [("ABC", "ABC")] * 2, DelayedScaling(), private_copy=True)
    for name in "ABC":
        assert torch.equal(first[name], second[name])
        assert first[name][0] == oracle.scale_for(3 * ord(name), oracle.E4M3)


def _stages(with_group, same_recipe=True):
    stage = dist.get_rank() // 2
    model = mlp(1 + stage * same_recipe, grid(2)[0], name="fc")
    recipe = DelayedScaling(margin=0 if same_recipe else stage)
    try:
        with distfp8.autocast(recipe=recipe, amax_reduction_group=with_group and dist.group.WORLD):
            y = model(torch.full((2, 32), 1.0 + stage))
    except RuntimeError as error:
        return str(error)
    y.sum().backward()
    return model[0].fp8_meta["scaling_fwd"].scale[0].item()


def test_pipeline_stages_keep_to_themselves(ranks):
    assert ranks(4).run(_stages, None) == [448, 448, 224, 224]


def test_a_group_that_spans_stages_is_an_error_on_every_rank(ranks):
    for message in ranks(4).run(_stages, True):
        assert "'fc'(32, 32, column)" in message and "ranks [0, 1]: built 1" in message


def test_different_recipes_in_a_group_are_an_error_on_every_rank(ranks):
    for message in ranks(4).run(_stages, True, same_recipe=False):
        assert (
            "ranks [0, 1]: DelayedScaling(margin=0" in message
            and "ranks [2, 3]: DelayedScaling(margin=1" in message
        )


def _recomputed(recipe, use_reentrant):
    runs = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model, x = mlp(2, grid(2)[0]), (torch.randn(8, 32) * (1 + dist.get_rank())).requires_grad_()
        for _ in range(2):
            with distfp8.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
                y = x
                for block in (model[:2], model[2:]):
                    y = checkpoint(block, y, use_reentrant=use_reentrant) if recomputes else block(y)
            y.square().sum().backward()
        runs.append(
            [y, x.grad, *(p.grad for p in model.parameters()), *(layer.get_extra_state() for layer in model)]
        )
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("recipe", [DelayedScaling(warm_start=True), Float8CurrentScaling()])
def test_recompute(ranks, recipe, use_reentrant):
    ranks(4).run(_recomputed, recipe, use_reentrant)


def _sequence_parallel_gradients():
    group, rank = grid(2)[0], dist.get_rank()
    model = torch.nn.Sequential(torch.nn.RMSNorm(32), *mlp(2, group))
    model[0].weight.sequence_parallel = model[1].bias.sequence_parallel = True
    for parameter in model.parameters():
        parameter.main_grad = torch.full_like(parameter, 1.0 + rank)
    model[0].weight.grad = model[0].weight.main_grad
    with Trace() as trace:
        distfp8.reduce_sequence_parallel_grads(model)
    assert len(trace.collectives) == 1
    return [parameter.main_grad.mean().item() for parameter in model.parameters()]


def test_one_call_sums_the_sequence_parallel_gradients(ranks):
    assert ranks(2).run(_sequence_parallel_gradients)[1] == [3, 2, 3, 2, 3, 2, 2, 2, 3]


def _edges():
    model = mlp(1, grid(2)[0])
    y, dx, _ = step(model[0], torch.ones(0, 3, 32), torch.ones(0, 3, 16), Float8CurrentScaling())
    assert y.shape == (0, 3, 16) and dx.shape == (0, 3, 32) and not model[0].weight.grad.any()
    with pytest.raises(ValueError, match=r"dimension 0 over 2 ranks.*\(3, 2, 16\)"):
        model[1](torch.ones(3, 2, 16))
    with (
        pytest.warns(UserWarning, match="ran no layer"),
        distfp8.autocast(amax_reduction_group=dist.group.WORLD),
    ):
        pass
    x = uneven(8, 16)
    quantizer = distfp8.Float8CurrentScalingQuantizer(oracle.E4M3, "cpu", with_amax_reduction=True)
    oracle.assert_close(
        quantizer(x.chunk(2)[dist.get_rank()]), oracle.Current(oracle.E4M3)(x).chunk(2)[dist.get_rank()]
    )


def test_edges(ranks):
    ranks(2).run(_edges)


def _run_on_rank_0_only(before):
    layers, world = torch.nn.ModuleList(distfp8.Linear(16, 16) for _ in range(2)), dist.group.WORLD
    if before == "evaluation":
        with torch.no_grad(), distfp8.autocast():
            layers[1](torch.ones(1, 16))
    average = copy.deepcopy(layers) if before == "copy" and dist.get_rank() == 0 else None
    for count in (1, 2 - dist.get_rank()):
        with distfp8.autocast(amax_reduction_group=world):
            loss = sum(layer(torch.full((1, 16), 7.0)).sum() for layer in layers[:count])
        loss.backward()
    del average
    return layers[1].fp8_meta["scaling_fwd"].scale[0].item()


@pytest.mark.parametrize("before", ["evaluation", "copy"])
def test_a_skipped_layer_follows_its_peers_whatever_came_before(ranks, before):
    assert ranks(2).run(_run_on_rank_0_only, before) == [64, 64]


def _two_recipes():
    layers, world = [distfp8.Linear(16, 16, name=name) for name in "abc"], dist.group.WORLD
    for number in range(2):
        with distfp8.autocast(enabled=False):
            for index, layer in list(enumerate(layers))[number * dist.get_rank() :]:
                with distfp8.autocast(recipe=DelayedScaling(margin=index % 2), amax_reduction_group=world):
                    layer(torch.full((1, 16), 1.0 if dist.get_rank() or not number else 448.0))
    return [layer.fp8_meta["scaling_fwd"].scale[0].item() for layer in layers]


def test_two_recipes_in_one_group_do_not_cross_their_collectives(ranks):
    assert ranks(2).run(_two_recipes) == [[1, 0.5, 1]] * 2


def _under_fsdp():
    tp_group, dp_group = grid(2)
    model, counts = mlp(1, tp_group), []
    for layer in model:
        fully_shard(layer, mesh=DeviceMesh.from_group(dp_group, "cpu"), reshard_after_forward=True)
    for index in range(4):
        with (
            Trace() as trace,
            distfp8.autocast(recipe=Float8CurrentScaling(), amax_reduction_group=dist.group.WORLD),
        ):
            y = model[1](model[0](torch.randn(4, 32), index == 0), index == 0)
        y.sum().backward()
        counts.append(sum(call.numel for call in trace.collectives if "allreduce" in call.name))
    distfp8.reduce_sequence_parallel_grads(model)
    assert (model[1].bias.grad.full_tensor() == 4 * 8).all()
    assert counts[1:] == [counts[0] // 2] * 3, "the weights are measured once"


def test_fsdp2_keeps_the_cache_and_the_sequence_parallel_sum(ranks):
    ranks(4).run(_under_fsdp)


def _launches_under_sp(mode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFP8_BACKEND", "triton")
        sharding = Sharding(mode, True, grid(2)[0])
        layer, x = sharding.layer(torch.ones(32, 32)), torch.ones(32, 32)
        with launches() as trace:
            step(layer, sharding.input(x), sharding.output(x), DelayedScaling())
    return sorted(name for name in trace.work if name.endswith(("_kernel", "_mm")) and "update" not in name)


@pytest.mark.parametrize("mode", ["column", "row"])
def test_sequence_parallelism_adds_one_transpose(ranks, triton_backend, mode):
    assert ranks(2).run(_launches_under_sp, mode)[0] == ["_cast_kernel"] * 3 + ["_scaled_mm"] * 3 + [
        "_transpose_kernel"
    ]


def _settings_after_construction():
    sharding, weight, x, dy = (
        Sharding("row", True, dist.group.WORLD),
        uneven(16, 32),
        uneven(8, 32),
        uneven(8, 16),
    )
    layer = Sharding("row", False, dist.group.WORLD).layer(weight, torch.zeros(16))
    layer.sequence_parallel = True
    sharding.check(layer, x, dy, None, (x @ weight.T, dy @ weight, dy.T @ x))
    oracle.assert_close(layer.bias.grad, dy.sum(0))
    layer.parallel_mode = None
    oracle.assert_close(layer(sharding.input(x)), sharding.input(x) @ sharding.weight(weight).T)
    with pytest.raises(ValueError, match="cannot become 'column'-parallel"):
        layer.parallel_mode = "column"
    with pytest.raises(ValueError, match="norm's gradients"):
        distfp8.LayerNormLinear(8, 8, parallel_mode="column", tp_group=dist.group.WORLD).parallel_mode = None


def test_settings_after_construction_apply(ranks):
    ranks(2).run(_settings_after_construction)
