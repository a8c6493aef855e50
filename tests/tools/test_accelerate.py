"""Accelerate, `transformers.Trainer` and PEFT, with their real packages."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tool_models import as_under_torchrun, assert_same, llama, mlp, without_head

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
WARM = DelayedScaling(warm_start=True)


def _train_under_fsdp2(fp8_all_gather, recipe, dtype, efficient_loading):
    model = distfp8.convert(llama(dtype), recipe, without_head, fp8_all_gather)
    start = {name: parameter.detach().float().clone() for name, parameter in llama(dtype).named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with as_under_torchrun():
        precision = "bf16" if dtype == torch.bfloat16 else "no"
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision)
        # Accelerate picks FSDP only on accelerators.
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=efficient_loading,
        )
        model, optimizer = accelerator.prepare(model, optimizer)
        for ids in torch.randint(48, (3, 2, 2, 8))[:, dist.get_rank()]:
            accelerator.backward(model(ids, labels=ids).loss)
            distfp8.update_scales(model)
            optimizer.step()
            optimizer.zero_grad()
    end = {key: value.full_tensor() for key, value in model.state_dict().items() if key in start}
    assert len(start) == 21 and not any(torch.equal(end[name], start[name]) for name in start)
    assert (model.model.layers[0].mlp.up_proj._linear_state.source is not None) == fp8_all_gather
    return end


def _with_and_without_the_gather(*options):
    assert_same(*(_train_under_fsdp2(gathers, *options) for gathers in (True, False)))


@pytest.mark.parametrize(
    "options",
    [
        (Float8CurrentScaling(), torch.float32, False),
        (Float8CurrentScaling(), torch.bfloat16, False),
        (WARM, torch.float32, True),
        (WARM, torch.bfloat16, True),
    ],
    ids=["fp32", "bf16", "efficient loading", "both"],
)
def test_all_parameters_train_under_accelerates_fsdp2(ranks, options):
    ranks(2).run(_with_and_without_the_gather, *options)


def test_accelerate_rebuilds_a_weight():
    model, values = distfp8.convert(mlp(), fp8_all_gather=True), torch.randn(128, 64)
    kind = type(model[0].weight)
    accelerate.utils.set_module_tensor_to_device(model, "0.weight", "cpu", values)
    weight = model[0].weight
    assert type(weight) is kind and isinstance(weight, nn.Parameter) and weight.requires_grad
    assert torch.equal(weight, values)


def _run_trainer(folder, checkpoint):
    class UpdateScales(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            distfp8.update_scales(model, dist.group.WORLD)

    model = distfp8.convert(llama(), WARM, without_head)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(48, (32, 8))]
    with as_under_torchrun():
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[UpdateScales]).train(checkpoint)
    dist.barrier()
    return model.state_dict()


def _resume_under_trainer(folder):
    whole = _run_trainer(f"{folder}/whole", None)
    assert_same(_run_trainer(f"{folder}/resumed", f"{folder}/whole/checkpoint-3"), whole)
    return whole


def test_trainer_resumes_exactly_with_a_group(ranks, tmp_path):
    assert_same(*ranks(2).run(_resume_under_trainer, tmp_path))


@pytest.mark.filterwarnings("ignore:fp8_all_gather has no effect")
@pytest.mark.parametrize("fp8_all_gather", [False, True])
def test_lora_trains_and_merges(fp8_all_gather):
    peft = pytest.importorskip("peft")
    plain, ids = llama(), torch.randint(48, (2, 8))
    ours = distfp8.convert(copy.deepcopy(plain), WARM, without_head, fp8_all_gather)
    merged = []
    for base in (ours, plain):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["up_proj"]))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            distfp8.update_scales(model)
            optimizer.step()
        merged.append(model.merge_and_unload().model.layers[0].mlp.up_proj.weight)
    start = llama().model.layers[0].mlp.up_proj.weight
    oracle.assert_close(merged[0] - start, merged[1] - start, 0.25)
