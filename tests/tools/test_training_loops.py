"""The callbacks of `transformers.Trainer` and Lightning, and Accelerate's hooks, against a plain loop."""

import contextlib
import copy
import functools
import json
import pickle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import distfp8
import distfp8.huggingface
from distfp8 import debug
from distfp8.recipe import DelayedScaling
from probes import kernel_calls
from tool_models import as_under_torchrun, assert_same, llama, load, mlp, sample, state_of, without_head

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(delayed scales|convert)")

DELAYED = DelayedScaling(amax_history_len=4)
IDS = torch.arange(32 * 8).view(32, 8) ** 2 % 47
X = torch.randn(8, 4, 64, generator=torch.Generator().manual_seed(0))
STEPS, MICROBATCHES = 4, 2


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@contextlib.contextmanager
def logged_steps(folder):
    log, steps = {"enabled": True, "tensors": ["weight"], "stats": ["max"]}, []
    section = {"enabled": True, "layers": {"layer_name_regex_pattern": ".*"}}
    debug.initialize({"all": section | {"transformer_engine": {"LogTensorStats": log}}}, log_dir=folder)
    try:
        yield steps
    finally:
        debug.end_debug()
    steps += sorted({record["step"] for record in debug.read_log(folder)})


def assert_the_cache_saves_casts_and_changes_no_bit(run, layers):
    """`run(cache_weights)` trains, and returns the model."""
    states, casts = [], []
    for cache_weights in (False, True):
        with kernel_calls() as calls:
            states.append(state_of(run(cache_weights)))
        casts.append(calls["cast"])
    assert_same(*states)
    # The input, the weight and the gradient in every pass, or the weight in one of a step.
    assert casts == [STEPS * layers * 3 * MICROBATCHES, STEPS * layers * (2 * MICROBATCHES + 1)]
    return states[0]


def assert_no_unexpected_keys(folder):
    loaded, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded


# transformers.Trainer


def converted_llama():
    return distfp8.convert(llama(), DELAYED, without_head)


def with_adapters():
    peft, base = pytest.importorskip("peft"), distfp8.convert(llama(), DELAYED)
    return peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    )


def trainer(model, folder, callbacks=None, **changes):
    settings = {"max_steps": STEPS, "gradient_accumulation_steps": MICROBATCHES, "save_steps": 2}
    settings |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **settings | changes)
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    callbacks = [distfp8.huggingface.Fp8Callback()] if callbacks is None else callbacks
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks
    )


def trained(model, folder, checkpoint=None, **options):
    trainer(model, folder, **options).train(checkpoint and str(checkpoint))
    return model


def test_trainer_updates_the_scales_and_casts_each_weight_once_a_step(tmp_path):
    class ByHand(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            distfp8.update_scales(model)

    def run(cache_weights):
        callbacks = [distfp8.huggingface.Fp8Callback(cache_weights)]
        return trained(converted_llama(), tmp_path, callbacks=callbacks, save_strategy="no")

    state = assert_the_cache_saves_casts_and_changes_no_bit(run, layers=14)
    assert_same(state, trained(converted_llama(), tmp_path, callbacks=[ByHand]).state_dict())
    # That checkpoint has its scales beside the weights.
    assert_same(state, trained(converted_llama(), tmp_path, tmp_path / "checkpoint-2").state_dict())


@pytest.mark.parametrize("build", [converted_llama, with_adapters])
def test_trainer_resumes_exactly_from_a_checkpoint_that_has_moved(tmp_path, build):
    model = trained(build(), tmp_path / "whole")
    checkpoint = (tmp_path / "whole" / "checkpoint-2").rename(tmp_path / "moved")
    restores = build is converted_llama
    resumed = trained(
        build(), tmp_path / "resumed", checkpoint, restore_callback_states_from_checkpoint=restores
    )
    assert_same(resumed.state_dict(), model.state_dict())
    if build is with_adapters:
        model = model.merge_and_unload()
    else:
        assert_no_unexpected_keys(checkpoint)
    for index, each in enumerate((model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))):
        each.save_pretrained(tmp_path / "final", state_dict=each.state_dict() if index else None)
        assert_same(assert_no_unexpected_keys(tmp_path / "final").lm_head.weight, model.lm_head.weight)
    assert any(key.endswith("_extra_state") for key in model.state_dict())


def test_trainer_steps_the_debugger_and_loads_the_best_models_scales(tmp_path):
    class FirstIsBest(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_step"] = state.global_step

    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "step", "greater_is_better": False}
    run = trainer(converted_llama(), tmp_path, [distfp8.huggingface.Fp8Callback, FirstIsBest], **options)
    run.train()
    first = next(entry["eval_loss"] for entry in run.state.log_history if "eval_loss" in entry)
    assert run.evaluate()["eval_loss"] == first
    with logged_steps(tmp_path / "log") as steps:
        trained(converted_llama(), tmp_path / "resumed", tmp_path / "checkpoint-2", save_strategy="no")
    assert steps == [2, 3]


def test_trainer_names_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match=r"call distfp8\.convert"):
        trained(llama(), tmp_path)
    with pytest.raises(ValueError, match="pass it one"):
        trained(converted_llama(), tmp_path, callbacks=[distfp8.huggingface.Fp8Callback] * 2)
    with pytest.raises(TypeError, match="True or False"):
        distfp8.huggingface.Fp8Callback(DELAYED)
    trained(converted_llama(), tmp_path, max_steps=1)
    file = tmp_path / "checkpoint-1" / "trainer_state.json"
    state = json.loads(file.read_text())
    state["stateful_callbacks"]["Fp8Callback"]["scales"] = {"gone": "", "model.layers.0.mlp.up_proj": "AAAA"}
    file.write_text(json.dumps(state))
    with pytest.raises(ValueError, match=r"up_proj: .* damaged"), pytest.warns(UserWarning, match="gone"):
        trained(converted_llama(), tmp_path, file.parent)


def _trainer_on_ranks(folder):
    with as_under_torchrun():
        model = trained(converted_llama(), folder / "whole")
        dist.barrier()
        resumed = trained(converted_llama(), folder / "resumed", folder / "whole" / "checkpoint-2")
    assert_same(resumed.state_dict(), model.state_dict())
    return model.state_dict()


def test_trainer_resumes_exactly_under_ddp(ranks, tmp_path):
    assert_same(*ranks(2).run(_trainer_on_ranks, tmp_path))


def _trainer_on_a_sharded_model(folder, sizes):
    states, casts = [], []
    for cache_weights in (False, True):
        model = load(folder / "start", **sizes)
        # Accelerate allows tensor parallelism only on accelerators.
        on_cpu = mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator")
        with as_under_torchrun(), on_cpu, kernel_calls() as calls:
            distfp8.convert(model, DELAYED, without_head, fp8_all_gather="fsdp_size" in sizes)
            callbacks = [distfp8.huggingface.Fp8Callback(cache_weights)]
            trained(model, folder, callbacks=callbacks, max_steps=2, save_only_model=True)
        dist.barrier()
        states.append(assert_no_unexpected_keys(folder / "checkpoint-2").state_dict())
        casts.append(calls["cast"])
        dist.barrier()
    assert_same(*states)
    assert casts[1] == 2 * 14 * (2 * MICROBATCHES + 1) < casts[0]


@pytest.mark.parametrize("size", ["tp_size", "fsdp_size"])
def test_trainer_with_a_model_that_transformers_has_sharded(ranks, tmp_path, size):
    pytest.importorskip("transformers.distributed.tensor_parallel")
    llama().save_pretrained(tmp_path / "start")
    ranks(2).run(_trainer_on_a_sharded_model, tmp_path, {size: 2})


# Accelerate


def converted_mlp():
    torch.manual_seed(0)
    return distfp8.convert(mlp(), DELAYED)


def loss_of(model, x):
    return (model(x) - x).square().mean()


def by_hand(after_step=lambda model: None, kind=torch.optim.AdamW):
    model = converted_mlp()
    optimizer = kind(model.parameters())
    for batches in X.split(MICROBATCHES):
        for x in batches:
            (loss_of(model, x) / MICROBATCHES).backward()
        distfp8.update_scales(model)
        optimizer.step()
        optimizer.zero_grad()
        after_step(model)
    return model.state_dict()


def halve_through_data(model):
    # A pass before the write must leave no bytes behind either.
    with torch.no_grad():
        model(X[0])
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def accelerated(
    cache_weights=True,
    batches=X,
    resume=None,
    save=None,
    after_step=lambda model: None,
    kind=torch.optim.AdamW,
):
    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCHES),
        converted_mlp(),
    )
    model, optimizer = accelerator.prepare(model, kind(model.parameters()))
    distfp8.huggingface.attach_to_accelerator(accelerator, model, optimizer, cache_weights)
    if resume:
        accelerator.load_state(resume)
    for x in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, x))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            after_step(model)
    if save:
        accelerator.save_state(save)
    return model


def test_accelerate(tmp_path):
    state = assert_the_cache_saves_casts_and_changes_no_bit(accelerated, layers=3)
    assert_same(state, by_hand())
    accelerated(batches=X[:4], save=tmp_path)
    with logged_steps(tmp_path / "log") as steps:
        assert_same(accelerated(batches=X[4:], resume=tmp_path).state_dict(), state)
    assert steps == [2, 3]
    assert_same(accelerated(after_step=halve_through_data).state_dict(), by_hand(halve_through_data))


def test_accelerate_names_what_is_wrong():
    accelerator, model = accelerate.Accelerator(cpu=True), converted_mlp()
    optimizer, attach = torch.optim.AdamW(model.parameters()), distfp8.huggingface.attach_to_accelerator
    with pytest.raises(TypeError, match=r"accelerator\.prepare returned"):
        attach(accelerator, model, optimizer)
    attach(accelerator, *(prepared := accelerator.prepare(model, optimizer)))
    with pytest.raises(ValueError, match="already"):
        attach(accelerator, *prepared)


# Lightning


def fitted(
    folder,
    cache_weights=True,
    epochs=2,
    checkpoint=None,
    after_step=lambda model: None,
    kind=torch.optim.AdamW,
):
    lightning = pytest.importorskip("lightning")
    from distfp8.lightning import Fp8Callback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mlp = converted_mlp()

        def training_step(self, batch, index):
            return loss_of(self.mlp, X[4 * self.current_epoch + index])

        def on_train_batch_end(self, outputs, batch, index):
            if index % MICROBATCHES:
                after_step(self.mlp)

        def configure_optimizers(self):
            return kind(self.parameters())

    saves = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    run = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=MICROBATCHES,
        callbacks=[saves, Fp8Callback(cache_weights)],
        **quiet,
    )
    run.fit(model := Model(), DataLoader(range(4)), ckpt_path=checkpoint)
    return model.mlp


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(tmp_path):
    state = assert_the_cache_saves_casts_and_changes_no_bit(lambda caches: fitted(tmp_path, caches), layers=3)
    assert_same(state, by_hand())
    with logged_steps(tmp_path / "log") as steps:
        assert_same(fitted(tmp_path, checkpoint=tmp_path / "step=2.ckpt").state_dict(), state)
    assert steps == [2, 3]
    assert_same(fitted(tmp_path, after_step=halve_through_data).state_dict(), by_hand(halve_through_data))


LEAN = functools.partial(distfp8.optim.AdamW, moments="fp8")


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("tool", ["accelerate", "lightning"])
def test_our_optimizers_weights_are_cast_together_after_what_a_tool_writes(tmp_path, tool):
    run = accelerated if tool == "accelerate" else functools.partial(fitted, tmp_path)
    expected = by_hand(halve_through_data, functools.partial(LEAN, fp8_weights="none"))
    with kernel_calls() as calls:
        state = run(after_step=halve_through_data, kind=LEAN).state_dict()
    assert_same(state, expected)
    # Inputs and gradients, the evaluations' inputs and weights, and the first step's weights.
    assert calls["cast"] == 3 * (STEPS * 2 * MICROBATCHES + STEPS * 2 + 1)


def test_trainer_resumes_exactly_with_our_optimizer(tmp_path):
    def run(folder, checkpoint=None):
        loop = trainer(model := converted_llama().bfloat16(), folder)
        loop.optimizer_cls_and_kwargs = distfp8.optim.AdamW, {"moments": "fp8", "master_weights": False}
        loop.train(checkpoint)
        assert loop.optimizer.state[model.lm_head.weight]["exp_avg"].dtype == torch.uint8
        return model.state_dict()

    assert_same(run(tmp_path / "whole"), run(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2")))


@pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch.utils.data)")
@pytest.mark.parametrize("word", ["transformers.Trainer", "Accelerator", "lightning.Trainer", "peft"])
def test_the_manuals_samples(tmp_path, monkeypatch, word):
    lightning, model = pytest.importorskip("lightning"), converted_llama()
    monkeypatch.chdir(tmp_path)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer

    optimizer, module = torch.optim.SGD(model.parameters()), Module()
    module.model, dataset = model, [{"input_ids": ids, "labels": ids} for ids in IDS[:2]]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], max_steps=1)
    scope = globals() | locals() | {"loader": DataLoader(dataset, 2), "peft": pytest.importorskip("peft")}
    exec(sample(word), scope)
    if word == "peft":
        assert all("lora" in row.name for row in distfp8.coverage(model).left_out)
    else:
        assert model.model.layers[0].mlp.up_proj.fp8_meta["scaling_fwd"].scale[0] != 1


# What the adapters stored at version 1, after two steps. The layer had seen an input of 2 and a weight of 4.
STORED = json.loads(Path(__file__).with_name("adapters_format_1.json").read_text())


def resume_trainer(stored, folder):
    model = distfp8.convert(torch.nn.Sequential(torch.nn.Linear(4, 4)), DELAYED)
    state = SimpleNamespace(global_step=2, stateful_callbacks={"Fp8Callback": stored})
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    distfp8.huggingface.Fp8Callback().on_train_begin(arguments, state, None, model)
    return model[0].fp8_meta["scaling_fwd"].scale[:2].tolist()


def resume_accelerate(stored, folder):
    accelerated(batches=[], save=folder)
    (folder / "distfp8_steps.json").write_text(json.dumps(stored))
    with logged_steps(folder / "log") as steps:
        accelerated(batches=X[:2], resume=folder)
    return steps


def resume_lightning(stored, folder):
    pytest.importorskip("lightning")
    from distfp8.lightning import Fp8Callback

    (callback := Fp8Callback()).load_state_dict(stored)
    return callback.state_dict()["steps"]


@pytest.mark.parametrize(
    ("tool", "resume", "expected"),
    [
        ("trainer", resume_trainer, [448 / 2, 448 / 4]),
        ("accelerate", resume_accelerate, [2]),
        ("lightning", resume_lightning, 2),
    ],
)
def test_version_1_is_read_and_a_later_one_refused(tmp_path, tool, resume, expected):
    assert resume(STORED[tool], tmp_path / "first") == expected
    with pytest.raises(ValueError, match="has version 2"):
        resume(STORED[tool] | {"version": 2}, tmp_path / "later")
