"""LoRA on a frozen model: the bytes of its weights, and those kept for backward, beside bf16 and torchao.

    python benchmarks/frozen_weights.py [--model NAME] [--tokens N]

It needs transformers and peft. What is kept is all memory that a forward pass leaves alive, whoever holds it.
"""

import argparse
import copy
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distfp8
from baselines.contenders import has_torchao
from distfp8.bench.linears import RECIPES
from harness.timing import Row, machine, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]


def _storages(tensors: Any) -> set[Any]:
    leaves = (each for each in tree_leaves(tensors) if isinstance(each, Tensor))
    return {part.untyped_storage() for leaf in leaves for part in _plain_parts(leaf)}


class _NewMemory(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.alive.update(_storages(result) - _storages((args, kwargs)))
        return result


def kept_for_backward(model: nn.Module, tokens: Tensor) -> int:
    with _NewMemory() as memory:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    gc.collect()
    assert loss.requires_grad
    return sum(storage.nbytes() for storage in memory.alive)


def _is_base(module: nn.Module, path: str) -> bool:
    """The adapters are too thin to gain, and the head is tied."""
    return path.endswith("base_layer")


def _in_torchao(model: nn.Module) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(
        model, config=Float8LinearConfig(emulate=True), module_filter_fn=_is_base
    )


def contenders() -> Iterator[tuple[str, Callable[[nn.Module], nn.Module]]]:
    def ours(name: str, frozen_weights: Any) -> Callable[[nn.Module], nn.Module]:
        return lambda model: distfp8.convert(model, RECIPES[name], _is_base, frozen_weights=frozen_weights)

    yield "PyTorch bf16", lambda model: model
    if has_torchao():
        yield "torchao tensorwise", _in_torchao
    yield "distfp8 current", ours("current", None)
    for name in RECIPES:
        yield f"distfp8 {name}, `frozen_weights`", ours(name, "fp8")


def measure(base: nn.Module, length: int) -> list[Row]:
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    tokens, rows = torch.arange(length)[None] % base.config.vocab_size, []
    for name, prepare in contenders():
        model = prepare(copy.deepcopy(adapted))
        if "delayed" in name:
            model(input_ids=tokens[:, :1])  # The first pass makes the amax histories, which stay.
        weights = [module.weight for path, module in model.named_modules() if _is_base(module, path)]
        size, kept = sum(storage.nbytes() for storage in _storages(weights)), kept_for_backward(model, tokens)
        rows.append(
            {
                "": name,
                "Bytes a frozen weight": size / sum(weight.numel() for weight in weights),
                "Kept for backward, kB": kept / 1e3,
                "Kept / bf16": kept / 1e3 / rows[0]["Kept for backward, kB"] if rows else 1.0,
            }
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "MXFP8")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    print(table([machine("cpu")]), table(measure(loaded, options.tokens)), sep="\n\n")
