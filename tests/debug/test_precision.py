"""Features that change precision, against an oracle that decides each of the six slots by itself."""

import itertools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
from debugging import FP8_STATS, STATS, TENSORS, debugging, section
from distfp8 import debug
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import MODES, Sharding, step, tolerance, uneven
from oracle import E4M3, E5M2
from ranks import grid

GEMMS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}
SLOTS = [(gemm, tensor) for gemm, tensors in GEMMS.items() for tensor in tensors[:2]]
RESULTS = [(gemm, tensors[2]) for gemm, tensors in GEMMS.items()]
FORMATS = {"FP8E4M3": E4M3, "FP8E5M2": E5M2}
LOGGING = section(
    LogTensorStats={"tensors": TENSORS, "stats": STATS},
    LogFp8TensorStats={
        "tensors": TENSORS[:3],
        "stats": [*FP8_STATS, "mse_columnwise", "fp8_current_scaling_mse"],
    },
)
pytestmark = pytest.mark.filterwarnings(
    "ignore:FP8 statistics leave out", "ignore:.*no effect where", "ignore:a layer has other weights"
)


def subsets(items):
    return [chosen for size in range(len(items) + 1) for chosen in itertools.combinations(items, size)]


class Mix:
    """A config, and the delayed-scaling layer that it should make."""

    def __init__(self, disabled=(), current=(), fake=None):
        self.disabled, self.current, self.fake = disabled, current, fake or {}
        self.history = {name: oracle.Delayed(E5M2 if name == "gradient" else E4M3) for name in TENSORS[:3]}

    def sections(self):
        sections = [section(DisableFP8GEMM={"gemms": list(self.disabled)})]
        sections += [
            section(PerTensorScaling={"gemms": gemm, "tensors": tensor}) for gemm, tensor in self.current
        ]
        for (gemm, tensor), name in self.fake.items():
            sections.append(section(FakeQuant={"gemms": [gemm], "tensors": [tensor], "quant_format": name}))
        return sections

    def _value(self, gemm, name, x):
        if (gemm, name) in self.fake:
            return oracle.Current(FORMATS[self.fake[gemm, name]])(x)
        if name not in self.history or gemm in self.disabled or any(gemm == faked for faked, _ in self.fake):
            return x.double().cpu()
        scaler = self.history[name]
        return oracle.Current(scaler.dtype)(x) if (gemm, name) in self.current else scaler(x)

    def step(self, x, weight, dy):
        value = self._value
        y = value("fprop", "activation", x) @ value("fprop", "weight", weight).T
        dx = value("dgrad", "gradient", dy) @ value("dgrad", "weight", weight)
        wgrad = value("wgrad", "gradient", dy).T @ value("wgrad", "activation", x)
        for scaler in self.history.values():
            scaler.update()
        return [value(*slot, result) for slot, result in zip(RESULTS, (y, dx, wgrad), strict=True)]


def random_mix(seed, slots):
    draw = random.Random(seed)
    fake = {slot: draw.choice(list(FORMATS)) for slot in draw.sample(slots, draw.randint(1, 3))}
    current = [slot for slot in SLOTS if slot not in fake and draw.random() < 0.4]
    return Mix([gemm for gemm in GEMMS if draw.random() < 0.15], current, fake)


def batches(device="cpu"):
    """The range moves after a warm-up, so that delayed and current scales differ."""
    weight = uneven(24, 32).to(device) / 20
    for size in (1, 1, 3.7, 0.3):
        yield uneven(20, 32).to(device) * size, weight * size, uneven(20, 24).to(device) / size


def check(mix, log_dir, device="cpu", extra=(), sharding=None, **forward):
    layer = None
    with debugging(log_dir, *mix.sections(), *extra):
        for x, weight, dy in batches(device):
            if sharding is None:
                layer = layer or distfp8.Linear(32, 24, bias=False, device=device)
                layer.load_state_dict({"weight": weight})
                actual = step(layer, x, dy, DelayedScaling(), **forward)
                for result, expected in zip(actual, mix.step(x, weight, dy), strict=True):
                    oracle.assert_close(result, expected, tolerance(device))
            else:
                layer = layer or sharding.layer(weight)
                layer.load_state_dict({"weight": sharding.weight(weight)})
                sharding.check(layer, x, dy, DelayedScaling(), mix.step(x, weight, dy), **forward)
            debug.step()


@pytest.mark.parametrize("disabled", subsets(list(GEMMS)), ids="+".join)
def test_gemms_on_and_off(tmp_path, device, disabled):
    check(Mix(disabled), tmp_path, device)


@pytest.mark.parametrize("current", [chosen for chosen in subsets(SLOTS) if len(chosen) in (1, 2, 6)])
def test_per_tensor_scaling(tmp_path, current):
    check(Mix(current=current), tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_fake_quant_mixes_with_logging_and_caching(tmp_path, seed):
    check(random_mix(seed, SLOTS + RESULTS), tmp_path, extra=[LOGGING], is_first_microbatch=True)


def test_a_mix_on_each_back_end(tmp_path, device):
    check(Mix((), [("wgrad", "gradient")], {("fprop", "weight"): "FP8E5M2"}), tmp_path, device, [LOGGING])


def _sharded(log_dir, tp, mode, sp):
    sharding = Sharding(mode, sp, grid(tp)[0])
    # A partial sum cannot be rounded like the whole.
    results = RESULTS[:2] if (mode, sp) == (None, True) else RESULTS
    # Each tensor has one slot in either half, so its two copies differ in scale both ways round.
    mixes = [Mix(current=SLOTS[:3]), Mix(current=SLOTS[3:])] + [Mix([gemm]) for gemm in GEMMS]
    for mix in mixes + [random_mix(seed, SLOTS + results) for seed in range(6)]:
        check(mix, log_dir, sharding=sharding, is_first_microbatch=True)
    check(random_mix(7, SLOTS), log_dir, extra=[LOGGING], sharding=sharding)


@pytest.mark.parametrize(
    ("tp", "mode", "sp"), [*((2, *mode) for mode in MODES[1:]), (4, "column", True), (4, "row", False)]
)
def test_the_same_at_any_tp_size(ranks, tmp_path, tp, mode, sp):
    ranks(tp).run(_sharded, tmp_path, tp, mode, sp)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_with_recompute_cached_weights_and_fused_gradients(tmp_path, seed, use_reentrant):
    mix = random_mix(seed, SLOTS + RESULTS) if seed > 1 else [Mix(["fprop"]), Mix(current=SLOTS[:2])][seed]
    runs = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        layer, seen = distfp8.Linear(32, 24, fuse_wgrad_accumulation=True), []
        layer.weight.main_grad = torch.ones(24, 32)
        with debugging(tmp_path, *mix.sections()):
            for index, (x, _, dy) in enumerate(batches()):
                with distfp8.autocast():
                    args = x.requires_grad_(), index % 2 == 0
                    y = checkpoint(layer, *args, use_reentrant=use_reentrant) if recomputes else layer(*args)
                y.backward(dy)
                seen += [y, x.grad, layer.weight.main_grad.clone(), layer.get_extra_state()]
        runs.append(seen)
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("name", ["DisableFP8Layer", "DisableQuantizationLayer"])
def test_a_disabled_layer_stays_so_after_a_high_precision_warm_up(tmp_path, name):
    layer, other = distfp8.Linear(32, 24, name="exact"), distfp8.Linear(32, 24, name="other")
    x, _, dy = next(batches())
    with debugging(tmp_path, section({"layer_types": ["exact"]}, **{name: {}})):
        exact = step(layer, x, dy, None)
        debug.step()
        assert all(map(torch.equal, step(layer, x, dy, DelayedScaling()), exact))
        assert not torch.equal(step(other, x, dy, DelayedScaling())[0], other(x))


def test_fake_quant_acts_outside_autocast_and_leaves_a_cache_of_its_own(tmp_path):
    layer, (x, _, dy) = distfp8.Linear(32, 24, bias=False), next(batches())
    step(layer, x, dy, Float8CurrentScaling(), is_first_microbatch=True)
    with debugging(
        tmp_path, FakeQuantFp8={"gemms": "fprop", "tensors": "weight", "quant_format": "E5M2", "margin": 1}
    ):
        weight = oracle.round_trip(layer.weight, oracle.scale_for(oracle.amax(layer.weight), E5M2, 1), E5M2)
        oracle.assert_close(layer(x, is_first_microbatch=False), x.double() @ weight.T)


def test_per_tensor_scaling_needs_delayed_scaling(tmp_path):
    layer, (x, _, dy) = distfp8.Linear(32, 24, name="fc"), next(batches())
    with debugging(tmp_path, PerTensorScaling={"gemms": "fprop", "tensors": "weight"}):
        with pytest.raises(RuntimeError, match="needs a delayed or static scale, but the weight of fc"):
            step(layer, x, dy, Float8CurrentScaling())
        with pytest.warns(UserWarning, match="no effect where fprop runs in high precision"):
            layer(x)
