"""The update, on each back end, against fp64."""

import copy
import io

import pytest
import torch
from torch import nn

import adamw_oracle as oracle
from distfp8.optim import AdamW
from probes import launches

BF16 = torch.bfloat16
SETTINGS = {"lr": 3e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
# More than one program's share, a whole tile and a bit, less than a block, a scalar, and nothing.
SHAPES = [(130, 128), (2100,), (3, 7), (), (0, 4)]
MANTISSA_BITS = {"fp32": 23, "bf16": 7, "fp8": 3}


def parameters(dtype, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def give_gradients(held, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in held:
        sizes = torch.randn(parameter.shape, generator=generator).mul(2).exp()
        parameter.grad = (torch.randn(parameter.shape, generator=generator) * sizes / 100).to(parameter)


def snapshot(optimizer):
    return copy.deepcopy(optimizer.state_dict())["state"]


def run(held, optimizer, seeds):
    for seed in seeds:
        give_gradients(held, seed)
        optimizer.step()
    return [parameter.detach().cpu() for parameter in held], snapshot(optimizer)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False, equal_nan=True)


FORMATS = [
    (torch.float32, True, "fp32"),
    (torch.float16, True, "bf16"),
    (BF16, True, "fp8"),
    (BF16, True, "fp32"),
    (BF16, False, "bf16"),
    (BF16, False, "fp8"),
]


@pytest.mark.parametrize(("dtype", "master_weights", "moments"), FORMATS)
def test_a_step_is_fp64s_to_the_rounding_of_what_is_stored(device, dtype, master_weights, moments):
    held = parameters(dtype, device)
    optimizer = AdamW(held, **SETTINGS, master_weights=master_weights, moments=moments)
    _, before = run(held, optimizer, [0, 1])
    masters = [oracle.master_of(parameter, before[index]) for index, parameter in enumerate(held)]
    _, after = run(held, optimizer, [2])
    for index, parameter in enumerate(held):
        old, new = before[index], after[index]
        weight, first, second = oracle.step(
            masters[index], parameter.grad, old["exp_avg"], old["exp_avg_sq"], 3, **SETTINGS
        )
        assert new["step"] == 3
        master = oracle.master_of(parameter, new)
        # fp32 rounds the terms of a sum, which may be larger than the sum.
        allowed = 2.0**-22 * (masters[index].abs() + 10 * SETTINGS["lr"])
        assert ((master - weight).abs() <= allowed + (not master_weights) * oracle.spacing(weight, 7)).all()
        nearest = oracle.spacing(master, 10 if dtype == torch.float16 else 7).clamp_min(2.0**-24) / 2
        assert ((parameter.detach().cpu() - master).abs() <= nearest).all()
        for name, exact, binades in (("exp_avg", first, 15), ("exp_avg_sq", second, 31)):
            allowed = 2.0**-22 * (exact.abs() + old[name].cpu().abs())
            allowed += oracle.spacing(exact, MANTISSA_BITS[moments])
            if moments == "fp8":
                smallest = oracle.block_maximum(exact) * 2.0**-binades * 1.3
                allowed = torch.where(exact.abs() < smallest, smallest, allowed)
            assert ((new[name].cpu() - exact).abs() <= allowed).all(), name


@pytest.mark.parametrize(("dtype", "master_weights", "moments"), FORMATS[1:3] + FORMATS[4:])
@pytest.mark.parametrize(
    "device", [pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("interpreter", "gpu")], indirect=True
)
def test_the_kernel_has_the_references_bits(device, monkeypatch, dtype, master_weights, moments):
    def result(device):
        held = parameters(dtype, device, SHAPES[1:])
        # Not at a multiple of 16 bytes, and not contiguous.
        held += [nn.Parameter(torch.ones(41, device=device, dtype=dtype)[1:])]
        held += [nn.Parameter(torch.ones(5, 9, device=device, dtype=dtype).t())]
        return run(held, AdamW(held, master_weights=master_weights, moments=moments), [0, 1])

    ours = result(device)
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    assert_same(ours, result("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("maximize", [False, True])
def test_by_default_it_is_torchs_on_fp32_masters(dtype, maximize):
    ours = parameters(dtype)
    theirs = [nn.Parameter(parameter.detach().float().clone()) for parameter in ours]
    optimizers = [
        kind([{"params": held[:1], "lr": 0.02, "weight_decay": 0}, {"params": held[1:]}], maximize=maximize)
        for kind, held in ((AdamW, ours), (torch.optim.AdamW, theirs))
    ]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, [0.02, 0.001], 30) for each in optimizers]
    for seed in range(25):
        give_gradients(ours, seed)
        ours[2].grad = ours[2].grad if seed % 3 else None
        for parameter, master in zip(ours, theirs, strict=True):
            master.grad = None if parameter.grad is None else parameter.grad.float()
        for each in (*optimizers, *schedules):
            each.step()
    for parameter, master in zip(ours, theirs, strict=True):
        found = oracle.master_of(parameter, optimizers[0].state[parameter])
        torch.testing.assert_close(found, master.detach(), rtol=2e-6, atol=2e-7)


def test_updates_far_below_a_bf16_step_add_up_on_average():
    weight = nn.Parameter(torch.full((20_000,), 1.5, dtype=BF16))
    optimizer = AdamW([weight], 1e-4, weight_decay=0, master_weights=False)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    moved = 1.5 - weight.detach().double()
    # Each step is a trial with the chance 1e-4 / 2**-7. Trials that were not independent would spread more.
    variance = 100 * 0.0128 * (1 - 0.0128) * 2.0**-14
    assert abs(moved.mean() - 0.01) < 4 * (variance / 20_000) ** 0.5
    assert moved.var() == pytest.approx(variance, rel=0.05)
    assert abs(torch.corrcoef(torch.stack([moved[1:], moved[:-1]]))[0, 1]) < 0.03
    assert optimizer.state[weight].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_moments_decay_by_less_than_their_spacing(moments):
    """Rounded to nearest, they would stay as they are for ever."""
    weight = nn.Parameter(torch.zeros(8192))
    optimizer = AdamW([weight], betas=(0.999, 0.999), moments=moments)
    for step in range(201):
        weight.grad = torch.full_like(weight, step == 0)
        optimizer.step()
    for name in ("exp_avg", "exp_avg_sq"):
        assert snapshot(optimizer)[0][name].double().mean() == pytest.approx(1e-3 * 0.999**200, rel=0.006)


def test_a_second_moment_is_never_zero_under_a_first_that_is_not(device):
    # Each block has one size and zeros, or also a far larger one. The smallest have squares below fp32's.
    sizes = torch.exp2(torch.arange(-100.0, 1))
    gradient = torch.zeros(2, len(sizes), 32)
    gradient[:, :, 0], gradient[1, :, 1] = sizes, 1
    weight = nn.Parameter(torch.zeros_like(gradient, device=device))
    optimizer = AdamW([weight], 1.0, eps=1e-30, moments="fp8")
    for factor in (1, 0, 0):
        weight.grad = gradient.to(device) * factor
        optimizer.step()
        first, second = (snapshot(optimizer)[0][name] for name in ("exp_avg", "exp_avg_sq"))
        assert (first[0, :, 0] != 0).all() and (second[gradient != 0] > 0).all()
        assert not first[gradient == 0].any() and not second[gradient == 0].any()
    assert weight[:, 40:].abs().max() < 3


@pytest.mark.parametrize(("dtype", "master_weights", "moments"), FORMATS[2:5])
def test_what_is_not_finite_shows(device, dtype, master_weights, moments):
    (weight,) = held = parameters(dtype, device, [(128,)])
    optimizer = AdamW(held, master_weights=master_weights, moments=moments)
    weight.grad = torch.ones_like(weight)
    weight.grad[0], weight.grad[32], weight.grad[64] = torch.nan, torch.inf, -torch.inf
    for _ in range(2):
        optimizer.step()
        assert weight.isnan().nonzero().flatten().tolist() == [0, 32, 64]
        assert not snapshot(optimizer)[0]["exp_avg_sq"][:96:32].isfinite().any()
        weight.grad = torch.ones_like(weight)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_weight_that_is_written_between_steps_is_the_new_master(device, dtype):
    (weight,) = held = parameters(dtype, device, [(64,)])
    optimizer = AdamW(held)
    run(held, optimizer, [0])
    weight.data[:32], weight.data[32:] = 0, 7
    optimizer.param_groups[0]["lr"] = 0
    run(held, optimizer, [1])
    assert weight.tolist() == [0] * 32 + [7] * 32


def test_grad_scaler_unscales_and_skips_on_the_device(device):
    ours, plain = (parameters(torch.float32, device, [(40,)]) for _ in range(2))
    optimizer, scaler = AdamW(ours, eps=0.1, moments="fp8"), torch.amp.GradScaler(device)
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((ours[0] * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    other = AdamW(plain, eps=0.1, moments="fp8")
    for factor in (1.0, 2.0):
        plain[0].grad = torch.full_like(plain[0], factor)
        other.step()
    assert_same((ours, snapshot(optimizer)), (plain, snapshot(other)))


def test_main_grad_is_taken_in_its_own_precision_and_zeroed(device):
    (weight,) = held = parameters(BF16, device, [(40,)])
    frozen = nn.Parameter(torch.ones(3, device=device), requires_grad=False)
    weight.main_grad, frozen.main_grad = torch.full((40,), 1 + 2.0**-12, device=device), frozen.detach() * 1
    optimizer = AdamW([*held, frozen], betas=(0.5, 0.5))
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].unique().item() == 0.5 + 2.0**-13 and (frozen == 1).all()
    optimizer.zero_grad()
    assert not weight.main_grad.any()
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="both a grad and a main_grad"):
        optimizer.step()


@pytest.mark.parametrize(("dtype", "master_weights", "moments"), FORMATS)
def test_a_resume_is_exact(dtype, master_weights, moments):
    held, options = parameters(dtype), {"master_weights": master_weights, "moments": moments}
    optimizer, file = AdamW(held, **SETTINGS, **options), io.BytesIO()
    run(held, optimizer, [0, 1])
    torch.save((held, optimizer.state_dict()), file)
    twin = copy.deepcopy(optimizer)
    expected = run(held, optimizer, [2, 3])
    file.seek(0)
    held, stored = torch.load(file, weights_only=True)
    torch.manual_seed(5)
    optimizer = AdamW(held, **options)
    optimizer.load_state_dict(stored)
    assert_same(run(held, optimizer, [2, 3]), expected)
    assert_same(run(twin.param_groups[0]["params"], twin, [2, 3]), expected)


@pytest.mark.parametrize("moments", MANTISSA_BITS)
@pytest.mark.parametrize("fused", [False, True])
def test_it_goes_on_from_torchs_state(moments, fused):
    theirs = parameters(torch.float32)
    other = torch.optim.AdamW(theirs, **SETTINGS, fused=fused)
    start, stored = run(theirs, other, [0, 1, 2])
    start, ours = copy.deepcopy(start), copy.deepcopy(theirs)
    optimizer = AdamW(ours, moments=moments)
    optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
    assert optimizer.param_groups[0]["betas"] == SETTINGS["betas"]
    exact, found = stored[0]["exp_avg_sq"], snapshot(optimizer)[0]["exp_avg_sq"]
    in_range = exact > oracle.block_maximum(exact) * 2.0**-30
    assert ((found - exact).abs() <= oracle.spacing(exact, MANTISSA_BITS[moments]) / 2)[in_range].all()
    moves = [run(held, each, [3])[0][0] - start[0] for held, each in ((ours, optimizer), (theirs, other))]
    assert (moves[0] - moves[1]).norm() < max(2.0 ** -MANTISSA_BITS[moments] / 2, 1e-4) * moves[1].norm()


def test_the_state_follows_a_new_setting_or_dtype():
    (weight,) = held = parameters(BF16, shapes=[(64,)])
    optimizer = AdamW(held, moments="fp8")
    _, before = run(held, optimizer, [0])
    weight.data = weight.data.float()
    weight.grad = torch.zeros(64)
    optimizer.param_groups[0]["moments"] = "fp32"
    optimizer.step()
    assert_same(optimizer.state[weight]["exp_avg"], before[0]["exp_avg"].float() * 0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"eps": float("nan")}, "eps must be"),
        ({"betas": (0.9, 1)}, "betas must be"),
        ({"moments": "int8"}, "moments must be one of"),
        ({"fp8_weights": True}, "fp8_weights must be one of"),
        ({"amsgrad": True}, "no amsgrad"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW([{"params": parameters(BF16), **options}])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda held: torch.optim.SGD(held, momentum=0.9), "no AdamW"),
        (lambda held: torch.optim.Adam(held, weight_decay=0.1), "is Adam"),
        (lambda held: torch.optim.AdamW(held, amsgrad=True), "no amsgrad"),
        (lambda held: torch.optim.NAdam(held), "mu_product"),
        (lambda held: torch.optim.AdamW(held[::-1]), "exp_avg.* of shape"),
        (lambda held: AdamW([{"params": held, "state_version": 2}]), "version 2"),
    ],
)
def test_another_state_is_refused_and_changes_nothing(build, message):
    held = parameters(torch.float32, shapes=SHAPES[1:3])
    other, optimizer = build(held), AdamW(held, lr=0.5)
    run(held, other, [0])
    _, before = run(held, optimizer, [1])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_step_that_is_refused_changes_nothing():
    held = parameters(BF16, shapes=[(4,)]) + parameters(torch.float64, shapes=[(4,)])
    before = held[0].detach().clone()
    with pytest.raises(TypeError, match="float64"):
        run(held, AdamW(held, lr=1), [0])
    assert_same(held[0].detach(), before)


@pytest.mark.interpreter
@pytest.mark.parametrize("count", [2, 300])
def test_launches_do_not_grow_with_parameters_or_groups(triton_backend, count):
    held = parameters(BF16, shapes=[(16, 16)] * count)
    optimizer = AdamW([{"params": [each], "lr": 1 / (1 + at)} for at, each in enumerate(held)], moments="fp8")
    give_gradients(held, 0)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(0.0)
    for _ in range(2):
        with launches() as trace:
            optimizer.step()
    assert [name for name in trace.work if "record_function" not in name] == [
        "_count_kernel",
        "_adamw_kernel",
    ]


def test_hooks_see_the_state_as_it_is_saved_and_as_it_is_kept():
    (weight,), seen = parameters(BF16, shapes=[(4,)]), []
    optimizer = AdamW([weight], moments="fp8")
    run([weight], optimizer, [0])
    optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(saved["state"][0]["exp_avg"].dtype))
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: seen.append(saved["state"][0]["exp_avg"].dtype)
    )
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(own.state[weight]["exp_avg"].dtype))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [BF16, BF16, torch.uint8]
