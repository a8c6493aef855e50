"""Each private name in `distfp8._compat` still means what we take it to mean, and no other file has one."""

import ast
import datetime
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as torch_module
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distfp8
from distfp8 import _compat

aten = torch.ops.aten
SOURCE = Path(distfp8.__file__).parent
# Everyday names, the hooks of subclasses, and the key that `get_extra_state` is stored under.
EXEMPT = {"_version", "_parameters", "_modules", "_extra_state"}
EXEMPT |= {"_apply", "_load_from_state_dict", "_save_to_state_dict"}
# Those of NamedTuple, `os` and Megatron.
NOT_TORCHS = {
    "_asdict",
    "_fields",
    "_replace",
    "_make",
    "_exit",
    "_get_cuda_rng_state",
    "_set_cuda_rng_state",
    "_roll_tensor_packed_seq",
    "_get_main_param_and_optimizer_states",
    "_set_main_param_and_optimizer_states",
}
# transformers' interface for experts, which test_hugging_face_experts.py tests.
NOT_TORCHS |= {"_apply_gate", "_apply_post_expert_norm", "_default_apply_gate"}
# Accelerate's hooks, which test_sharded_while_loading.py tests.
NOT_TORCHS |= {"_old_forward"}
# The same hooks, which test_frozen_weights.py tests.
NOT_TORCHS |= {"_hf_hook"}
# What `save_pretrained` reads, which test_export_fp8.py tests.
NOT_TORCHS |= {"_auto_class", "_keys_to_ignore_on_save"}
# Strings that are parts of our own names, and attributes in old pickles.
OURS = re.compile(r"(?i)_distfp8_\w+|_columnwise|_max_over_orientations|_weight|_place|_sites?|_described")


def _names(tree):
    """(line, name, whether it is an attribute of `self`) for each attribute, import and dotted string."""
    pieces = {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.attr, ast.unparse(node.value) == "self"
        elif isinstance(node, ast.Constant) and id(node) not in pieces:
            if isinstance(node.value, str) and re.fullmatch(r"(torch\.[\w.]+|\w+)", node.value):
                yield from ((node.lineno, name, False) for name in node.value.split("."))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                yield from ((node.lineno, name, False) for name in path if "torch" in path[:2])


def _defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


def _private_uses(texts):
    """Private names that these files do not define, or that torch's modules and tensors have too."""
    trees = {path: ast.parse(text) for path, text in texts.items()}
    defined = {name for tree in trees.values() for name in _defined(tree)}
    torchs = {*dir(nn.Module()), *dir(torch.Tensor), *dir(torch)}
    return [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for line, name, is_of_self in _names(tree)
        if re.fullmatch(r"_[A-Za-z]\w*", name)
        and not (name in EXEMPT | NOT_TORCHS or OURS.fullmatch(name))
        and (name not in defined or (name in torchs and not is_of_self))
    ]


def test_no_other_file_has_a_private_name():
    texts = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.py")}
    del texts["_compat.py"]
    # `log_message` needs the line of its caller.
    found = [use for use in _private_uses(texts) if not re.fullmatch(r"debug/api.py:\d+: _getframe", use)]
    assert len(texts) > 100 and not found, "move them to distfp8/_compat.py, and test them here"


@pytest.mark.parametrize(
    "line",
    [
        "torch._foreach_add_(a, b)",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.distributed import _symmetric_memory",
        "getattr(weight, '_local_tensor')",
        "weight._local_tensor = other",
        "_base = tensor._base",
        "sys._getframe()",
    ],
)
def test_the_scan_finds(line):
    assert _private_uses({"new.py": line})


def test_importing_stays_light():
    heavy = "{'torch._dynamo', 'torch.distributed.tensor', 'torch.distributed._symmetric_memory', "
    heavy += "'transformers', 'accelerate', 'lightning', 'peft', 'safetensors'}"
    code = f"import sys, distfp8; distfp8._compat.disable_dynamo(print); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_running_frames():
    def inner(depth):
        return inner(depth - 1) if depth else _compat.running_frames("inner", "absent")

    assert [frame.f_locals["depth"] for frame in inner(2)] == [0, 1, 2]


def test_assert_async():
    _compat.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="our words"):
        _compat.assert_async(torch.tensor(False), "our words")


def test_flash_attention_has_the_arguments_that_we_give():
    arguments = _compat.flash_attention.default._schema.arguments
    assert [each.name for each in arguments if not each.kwarg_only] == (
        [
            "query",
            "key",
            "value",
            "cum_seq_q",
            "cum_seq_k",
            "max_q",
            "max_k",
            "dropout_p",
            "is_causal",
            "return_debug_mask",
        ]
    )
    assert {"scale", "window_size_left", "window_size_right"} <= {each.name for each in arguments}


def test_foreach():
    targets = [torch.zeros(1), torch.zeros(2)]
    _compat.foreach_copy_(targets, [torch.ones(1), torch.full((2,), 2.0)])
    _compat.foreach_mul_(targets, 3.0)
    assert torch.cat(targets).tolist() == [3, 6, 6]
    _compat.foreach_maximum_(targets, [torch.full((1,), 4.0), torch.tensor([0.0, 8.0])])
    norms = _compat.foreach_norm([each.bfloat16() for each in targets], 2.0, dtype=torch.float32)
    assert [(norm.item(), norm.dtype) for norm in norms] == [(4, torch.float32), (10, torch.float32)]
    _compat.foreach_zero_(targets)
    assert not torch.cat(targets).any()


def test_trees():
    assert _compat.tree_leaves(([1], {"a": (2, "b")})) == [1, 2, "b"]
    assert _compat.tree_map_only(int, str, ([1], {"a": 2.0})) == (["1"], {"a": 2.0})


def test_base_of_view():
    whole = torch.zeros(4)
    assert _compat.base_of_view(whole[1:][1:]) is whole and _compat.base_of_view(whole) is None


class Ask(torch.autograd.Function):
    """Keeps what `question(ctx)` says in backward."""

    @staticmethod
    def forward(ctx, question, answers, *tensors):
        ctx.question, ctx.answers = question, answers
        return sum(tensors)

    @staticmethod
    def backward(ctx, gradient):
        ctx.answers.append(ctx.question(ctx))
        return None, None, *[gradient] * len(ctx.next_functions)


def _leaf():
    return torch.ones((), requires_grad=True)


def test_backward_id_and_running_node():
    answers = []
    y = Ask.apply(lambda ctx: (_compat.backward_id(), _compat.running_node() is ctx), answers, _leaf())
    y.backward(retain_graph=True)
    y.backward()
    ids, are_running = zip(*answers, strict=True)
    assert len({-1, *ids}) == 3 and all(are_running) and _compat.backward_id() == -1


def test_call_when_backward_ends():
    x, seen = _leaf(), []
    Ask.apply(lambda _: _compat.call_when_backward_ends(lambda: seen.append(x.grad)), [], x * 2).backward()
    assert seen == [2]


def test_wants_all_gradients_and_keeps_graph():
    x, answers = _leaf(), []
    y = Ask.apply(lambda _: (_compat.wants_all_gradients(), _compat.keeps_graph()), answers, x)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward(inputs=[x], retain_graph=True)
    y.backward()
    assert answers == [(False, True), (False, True), (True, False)]


def test_will_run():
    a, b, answers = _leaf(), _leaf(), []
    y = Ask.apply(lambda ctx: [_compat.will_run(node) for node, _ in ctx.next_functions], answers, a * 2, b)
    torch.autograd.grad(y, a, retain_graph=True)
    torch.autograd.grad(y, b, retain_graph=True)
    y.backward()
    assert answers == [[True, False], [False, True], [True, True]]


def test_forward_ad_is_off_in_a_function_and_not_under_no_grad():
    seen = []

    def note(x):
        seen.append(_compat.is_forward_ad_enabled())
        return x * 2

    torch.no_grad()(note)(1)
    checkpoint.checkpoint(note, _leaf(), use_reentrant=True)
    assert seen == [True, False]


def test_innermost_saved_tensors_hooks():
    with (
        torch.autograd.graph.saved_tensors_hooks(id, repr),
        torch.autograd.graph.saved_tensors_hooks(abs, str),
    ):
        assert _compat.innermost_saved_tensors_hooks() == (abs, str)
        assert not _compat.open_checkpoints() and _compat.innermost_saved_tensors_hooks() == (abs, str)
    assert _compat.innermost_saved_tensors_hooks() is None


def test_open_checkpoints():
    seen = []

    def region(x):
        with torch.autograd.graph.save_on_cpu():
            seen.extend(_compat.open_checkpoints())
        return x.sin()

    y = checkpoint.checkpoint(region, _leaf(), use_reentrant=False)
    y.backward(retain_graph=True)
    y.backward()
    regions, ids = zip(*seen, strict=True)
    assert regions[0] is regions[1] is regions[2] and ids[0] is None and len(set(ids)) == 3


def test_fake_tensors():
    with FakeTensorMode() as mode:
        assert _compat.fake_mode() is mode and isinstance(torch.ones(1), _compat.FakeTensor)
    assert _compat.fake_mode() is None


def test_the_stack_of_dispatch_modes():
    with FlopCounterMode(display=False), FlopCounterMode(display=False):
        outer, inner = _compat.dispatch_modes()
        assert _compat.count_dispatch_modes() == 2
        assert _compat.pop_dispatch_mode() is inner and _compat.dispatch_modes() == [outer]
        _compat.push_dispatch_mode(inner)
        with _compat.without_dispatch_modes():
            assert not _compat.count_dispatch_modes()
        assert _compat.dispatch_modes() == [outer, inner]


def test_selective_checkpoint_modes():
    contexts = checkpoint.create_selective_checkpoint_contexts([aten.mm.default])
    assert tuple(map(type, contexts)) == _compat.SELECTIVE_CHECKPOINT_MODES


def test_a_wrapper_sees_operators_and_does_not_spread_its_class():
    class Sevens(_compat.WrapperTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return func(torch.full(args[0].shape, 7, dtype=args[0].dtype))

    result = -_compat.new_wrapper(Sevens, (2,), dtype=torch.int8, device="cpu")
    assert type(result) is torch.Tensor and result.dtype == torch.int8 and result.tolist() == [-7, -7]


def test_fsdp_sharding():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    for name in _compat.FSDP_SHARDING:
        assert ".new_zeros(" in inspect.getsource(getattr(FSDPParam, name))


def test_is_parameter():
    wrapper = _compat.new_wrapper(
        type("Blank", (_compat.WrapperTensor,), {"__torch_dispatch__": print}), (2,)
    )
    assert not isinstance(wrapper, torch.nn.Parameter)
    setattr(wrapper, _compat.IS_PARAMETER, True)
    assert isinstance(wrapper, torch.nn.Parameter)


def test_written_by():
    assert _compat.written_by(aten.add.Tensor, ("a", "b"), {}) == []
    assert _compat.written_by(aten.view.default, ("a", [1]), {}) == []
    assert _compat.written_by(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert _compat.written_by(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert _compat.written_by(aten._foreach_add_.List, (["a", "b"], ["c", "d"]), {}) == ["a", "b"]


def test_to_and_pin_memory():
    graph = make_fx(lambda x: x.to(torch.float16))(torch.ones(1)).graph
    to, pin_memory = _compat.TO_AND_PIN_MEMORY
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [to]
    # `pin_memory` is composite, so a subclass sees this one. It cannot run without a GPU.
    assert aten.pin_memory.default._can_decompose() and not pin_memory._can_decompose()


def test_buffers():
    norm = nn.BatchNorm1d(2)
    assert _compat.buffers(norm)["running_mean"] is norm.running_mean


def test_wrapped_children():
    module = nn.Identity()
    wrappers = torch.compile(module, backend="eager"), checkpoint_wrapper(module)
    assert (
        tuple(name for wrapper in wrappers for name, _ in wrapper.named_children())
        == _compat.WRAPPED_CHILDREN
    )


def _sees(module):
    return [position for position, sees in enumerate(_compat.hooks_on(module)) if sees]


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    ("kind", "position"), [("forward_pre", 0), ("full_backward", 0), ("forward", 1), ("full_backward_pre", 2)]
)
def test_hooks_on(monkeypatch, kind, position, is_global):
    # Removing a hook does not reset this.
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    module = nn.Identity()
    owner, prefix = (torch_module, "register_module") if is_global else (module, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(print):
        is_lone = kind == "forward_pre" and not is_global
        assert _compat.lone_forward_pre_hooks(module) == ([print] if is_lone else None)
        assert _sees(module) == [position]
        assert list(_compat.forward_hooks(module).values()) == [print] * (kind == "forward" and not is_global)
    assert _sees(module) == _compat.lone_forward_pre_hooks(module) == []


def test_a_replaced_or_compiled_forward_sees_the_input():
    replaced, compiled = nn.Identity(), nn.Identity()
    replaced.forward = abs
    compiled.compile(backend="eager")
    assert _sees(replaced) == _sees(compiled) == [0]
    assert _compat.lone_forward_pre_hooks(replaced) is _compat.lone_forward_pre_hooks(compiled) is None


def _groups():
    group, ours = dist.new_group(), torch.tensor([dist.get_rank() + 1.0])
    assert _compat.group_named(group.group_name) is group and _compat.group_named(None) is None
    functional = _compat.functional_collectives
    whole = functional.wait_tensor(functional.all_gather_into_tensor(ours, 2, group.group_name))
    part = functional.wait_tensor(functional.reduce_scatter_tensor(whole, "sum", 2, group.group_name))
    total = functional.wait_tensor(functional.all_reduce(ours, "sum", group.group_name))
    assert (whole.tolist(), part.item(), total.item()) == ([1, 2], 2 * ours.item(), 3)
    _compat.set_group_timeout(timeout := datetime.timedelta(seconds=77), group)
    assert group._get_backend(torch.device("cpu")).options._timeout == timeout


def _ddp():
    model, seen = nn.Linear(2, 2), []
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    ddp = nn.parallel.DistributedDataParallel(model)
    model.register_forward_hook(lambda *_: seen.append(_compat.active_ddp()))
    ddp(torch.ones(2))
    assert seen == [ddp] and _compat.active_ddp() is None
    assert list(map(id, _compat.ddp_parameters(ddp))) == [id(model.weight)]


def _fsdp():
    mesh, layers = init_device_mesh("cpu", (4,)), [nn.Linear(4, 4) for _ in range(3)]
    assert not any(map(_compat.is_under_fsdp, [*layers, None]))
    models = [
        fully_shard(nn.Sequential(layer), mesh=mesh, reshard_after_forward=setting)
        for layer, setting in zip(layers, (True, 2, False), strict=True)
    ]
    assert all(map(_compat.is_under_fsdp, [*layers, *models]))
    assert list(map(_compat.ranks_after_forward, layers)) == [4, 2, None]
    assert all(map(_compat.is_split_only_by_fsdp, layers)) and not _compat.is_split_only_by_fsdp(
        nn.Linear(4, 4)
    )
    models[0](torch.ones(4))
    assert list(map(_compat.fsdp_has_gathered, layers)) == [True, False, False]
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    assert _compat.fsdp_param_dtype(fully_shard(nn.Linear(4, 4), mp_policy=policy)) == torch.bfloat16
    assert _compat.fsdp_param_dtype(layers[0]) is None


def _dtensors():
    layer = parallelize_module(
        nn.Linear(4, 4), init_device_mesh("cpu", (2,)), RowwiseParallel(output_layouts=Partial())
    )
    (hook,) = _compat.forward_hooks(layer).values()
    assert _compat.output_layouts_of(hook) == (Partial(),)
    assert _compat.output_layouts_of(lambda *_: layer) == _compat.output_layouts_of(print) == ()
    assert getattr(layer.weight, _compat.LOCAL_TENSOR).shape == (4, 2)
    setattr(layer.weight, _compat.LOCAL_TENSOR, torch.ones(4, 2))
    assert layer.weight.to_local().sum() == 8


def _pipeline():
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(
        lambda *_: seen.append(_compat.running_frames(*_compat.PIPELINE_SHAPE_INFERENCE))
    )
    schedule = ScheduleGPipe(PipelineStage(model, dist.get_rank(), 2, torch.device("cpu")), 2)
    schedule.step(*[torch.ones(2, 2)] * (dist.get_rank() == 0))
    assert list(map(len, seen)) == [1, 0, 0]
    assert seen[0][0].f_globals["__name__"] == PipelineStage.__module__


@pytest.mark.parametrize(
    ("size", "check"), [(2, _groups), (2, _ddp), (4, _fsdp), (2, _dtensors), (2, _pipeline)]
)
def test_on_ranks(ranks, size, check):
    ranks(size).run(check)


def test_symmetric_memory_pipelines_take_their_arguments_in_our_order():
    gather, exchange = (list(inspect.signature(f).parameters) for f in _compat.symmetric_memory_pipelines())
    assert gather[:4] == ["shard", "shard_consumer", "ag_out", "group_name"]
    assert exchange[:3] == ["chunk_producer", "output", "group_name"]


@pytest.mark.gpu
def test_nvlinks():
    assert len(_compat.nvlinks(torch.device("cuda", 0))) == torch.cuda.device_count()


def test_what_counts_nvlinks_exists_without_a_gpu():
    c10d = torch._C._distributed_c10d
    assert "DeviceType" in c10d._detect_dma_connectivity.__doc__ and hasattr(c10d._DMAConnectivity, "matrix")


def _is_compiled(x):
    return x + torch.compiler.is_dynamo_compiling()


def test_disable_dynamo():
    disabled = _compat.disable_dynamo(_is_compiled)
    assert torch.compile(lambda x: disabled(x), backend="eager")(torch.zeros(())) == 0


def test_never_compile_alone():
    @_compat.never_compile_alone
    def function(x):
        return _is_compiled(x)

    @torch.compiler.disable(recursive=False)
    def eager_caller(x):
        return function(x), _is_compiled(x)

    assert torch.compile(lambda x: function(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1
    assert torch.compile(lambda x: eager_caller(x), backend="eager")(torch.zeros(())) == (0, 1)


def test_an_ordered_effect_runs_although_it_has_no_result():
    seen = []

    @torch.library.custom_op("distfp8_tests::note", mutates_args=())
    def note(x: torch.Tensor, number: int) -> None:
        seen.append(number)

    note.register_fake(lambda *_: None)
    note.register_effect(_compat.ORDERED_EFFECT)
    torch.compile(lambda x: (note(x, 1), note(x, 2), x + 1), backend="aot_eager", fullgraph=True)(
        torch.ones(1)
    )
    assert seen == [1, 2]


def test_each_trace_has_its_own_tracing_context():
    seen = []

    @torch.compiler.assume_constant_result
    def note():
        seen.append(_compat.tracing_context())
        return 1

    torch.compile(lambda x: x + note() + note(), backend="eager", fullgraph=True)(torch.ones(1))
    torch.compile(lambda x: x + note(), backend="eager", fullgraph=True)(torch.ones(1))
    assert seen[0] is seen[1] is not seen[2]


def test_compiled_context():
    y = torch.compile(lambda x: x.sin(), backend="aot_eager")(_leaf())
    assert type(y.grad_fn).__name__ == _compat.COMPILED_CONTEXT


def test_activation_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.25):
        assert _compat.activation_memory_budget() == 0.25
