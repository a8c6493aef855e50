"""Models that `from_pretrained` has split over ranks or devices before `convert` sees them."""

import warnings

import pytest
import torch
import torch.distributed as dist

import distfp8
import oracle
from probes import Trace
from recipes import MAIN
from tool_models import assert_same, load

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:convert")

IDS = torch.arange(32).view(2, 16) * 7 % 51
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 1, "vocab_size": 51, "use_cache": False}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True, "vocab_size": 64}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    for name, (kind, changes) in MODELS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SMALL | changes)
        )
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.data.normal_(std=0.1)
        model.save_pretrained(root / name)
    return root


@pytest.fixture
def two_ranks(ranks):
    pytest.importorskip("transformers.distributed.tensor_parallel")
    return ranks(2)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def step(model, group=None):
    model.zero_grad()
    output = model(IDS, labels=IDS)
    output.loss.backward()
    distfp8.update_scales(model, group)
    return [output.logits.detach(), *(whole(p.grad) for p in model.parameters())]


def assert_as_on_one_rank(ours, alone, group=None):
    assert distfp8.coverage(ours) == distfp8.coverage(alone)
    for _ in range(2):
        for found, expected in zip(step(ours, group), step(alone), strict=True):
            # Keys get no gradient from their bias but noise.
            if expected.abs().max() > 1e-7:
                oracle.assert_close(found, expected)
        with torch.no_grad():
            oracle.assert_close(ours(IDS).logits, alone(IDS).logits)


def _tensor_parallel(folder, name, recomputes):
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours, alone = (distfp8.convert(load(folder, **s), MAIN[name][0]) for s in ({"tp_size": 2}, {}))
    if recomputes:
        # Its first pass has gradients off, in which transformers' styles hide the DTensors.
        ours.gradient_checkpointing_enable({"use_reentrant": True})
    assert distfp8.coverage(ours).share == 1
    assert_as_on_one_rank(ours, alone)
    assert_same(*(each.eval().generate(IDS, max_new_tokens=2, do_sample=False) for each in (ours, alone)))


@pytest.mark.parametrize(
    ("model", "name", "recomputes"),
    [
        ("llama", "current", False),
        ("llama", "delayed", True),
        ("llama", "rowwise", False),
        ("tied", "mxfp8", False),
    ],
)
def test_tensor_parallelism_does_not_change_the_numbers(two_ranks, folders, model, name, recomputes):
    two_ranks.run(_tensor_parallel, folders / model, name, recomputes)


def _other_styles(folder):
    plan = {"model.layers.*.mlp.up_proj": "packed_colwise", "lm_head": "replicate"}
    with pytest.warns(UserWarning, match="up_proj, because transformers splits them with PackedColwise"):
        model = distfp8.convert(load(folder, tp_size=2, tp_plan=plan))
    x = torch.randn(4, 64)
    assert_same(model.lm_head(x), distfp8.convert(load(folder)).lm_head(x))
    with pytest.warns(UserWarning, match="experts, because .* split over ranks already"):
        model = distfp8.convert(load(folder.parent / "mixtral", tp_size=2, ep_size=2))
    alone = distfp8.convert(load(folder.parent / "mixtral"), filter_fn=lambda _, path: "experts" not in path)
    assert distfp8.coverage(model).share == distfp8.coverage(alone).share
    oracle.assert_close(model(IDS).logits, alone(IDS).logits)


def test_other_styles_are_kept_or_named(two_ranks, folders):
    two_ranks.run(_other_styles, folders / "llama")


def _fsdp(folder, name, fp8_all_gather):
    ours = distfp8.convert(load(folder, fsdp_size=2), MAIN[name][0], fp8_all_gather=fp8_all_gather)
    alone = distfp8.convert(load(folder), MAIN[name][0])
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (ours, alone)]
    assert distfp8.coverage(ours) == distfp8.coverage(alone)
    for _ in range(2):
        assert_same(step(ours, dist.group.WORLD), step(alone))
        for optimizer in optimizers:
            optimizer.step()
    with Trace() as trace:
        ours(IDS)
    return sum(call.numel * call.dtype.itemsize for call in trace.gathers())


def test_fsdp_changes_no_bit_and_gathers_in_fp8(two_ranks, folders):
    plain, in_fp8 = (
        two_ranks.run(_fsdp, folders / "llama", "delayed", gathers)[0] for gathers in (False, True)
    )
    assert in_fp8 < 0.4 * plain


@pytest.mark.parametrize("model", ["tied", "mixtral"])
def test_fsdp_with_weights_that_travel_in_high_precision(two_ranks, folders, model):
    two_ranks.run(_fsdp, folders / model, "current", True)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize(
    ("model", "name"), [("llama", "current"), ("llama", "delayed"), ("mixtral", "current")]
)
def test_device_map(folders, tmp_path, model, name):
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    options = {"device_map": places | {"model.rotary_emb": "cpu"}, "offload_folder": tmp_path}
    ours, alone = (
        distfp8.convert(
            transformers.AutoModelForCausalLM.from_pretrained(folders / model, **each), MAIN[name][0]
        )
        for each in (options, {})
    )
    assert ours.model.layers[0].self_attn.q_proj.weight.is_meta
    assert distfp8.coverage(ours) == distfp8.coverage(alone)
    for _ in range(2):
        for each in (ours, alone):
            each.zero_grad()
            each(IDS, labels=IDS).loss.backward()
            distfp8.update_scales(each)
        assert_same(*(each.model.embed_tokens.weight.grad for each in (ours, alone)))
    assert list(ours.state_dict()) == list(alone.state_dict())
    if name == "delayed":
        # Each pass brings a new weight, so evaluation measures its tensors.
        distfp8.convert(alone.model.layers)
    with torch.no_grad():
        assert_same(ours(IDS).logits, alone(IDS).logits)
