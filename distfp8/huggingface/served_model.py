"""The keys and the config under which transformers saves a model."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from distfp8.huggingface.served_adapter import Adapter
from distfp8.persistence.errors import CheckpointError, first_few
from distfp8.persistence.inventory import unwrapped_name, unwrapped_top
from distfp8.persistence.serving.served_model import ServedModel

_ROUTERS = ("gate", "router", "shared_expert_gate")


def transformer_in(model: nn.Module) -> PreTrainedModel | None:
    """Inside the wrappers of torch and of PEFT."""
    if not isinstance(model, nn.Module):
        return None
    model = unwrapped_top(model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
            raise CheckpointError("an export holds LoRA adapters, and no learned prompts")
        model = unwrapped_top(model.get_base_model())  # type: ignore[operator]
    return model if isinstance(model, PreTrainedModel) else None


class ServedTransformer(ServedModel):
    model: PreTrainedModel

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        if getattr(model, "hf_quantizer", None) is not None:
            raise CheckpointError("the model is still quantized: load it with distfp8.import_fp8")
        self.notes, self._adapter = [], Adapter(model)
        self.config = json.loads(model.config.to_json_string())
        self.config.pop("distributed_config", None)
        self.config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        self.config["dtype"] = str(model.dtype).removeprefix("torch.")
        # By their names in a model with no wrapper and no adapter.
        self._modules = {
            self._adapter.base_name(unwrapped_name(model, path)): module
            for path, module in model.named_modules(remove_duplicate=False)
        }
        self._ties = self._intact_ties()
        head = model.get_output_embeddings()
        self._heads = {
            self._adapter.base_name(unwrapped_name(model, path))
            for path, module in model.named_modules()
            if module is head
        }

    def _intact_ties(self) -> dict[str, str]:
        """Each weight that loaders make from another, with that one."""
        ties = self.model.get_expanded_tied_weights_keys(all_submodels=True)

        def parameter(name: str) -> Tensor | None:
            path, _, leaf = name.rpartition(".")
            return getattr(self._modules.get(path), leaf, None)

        if all(parameter(copy) is parameter(source) is not None for copy, source in ties.items()):
            return ties
        # They were trained apart, and a server that read the old config would drop one.
        for config in (self.config, self.config.get("text_config", {})):
            config["tie_word_embeddings"] = False
        self.notes.append("The config ties weights that the model does not, so the export's config does not.")
        return {}

    def groups(self, blanks: dict[str, Tensor]) -> list[list[str]]:
        """Tensors that the files join come in one group. Most are alone."""
        skipped = {*self._ties, *(self.model._keys_to_ignore_on_save or ())}
        adapter = set(self.adapter_names(blanks))
        blanks = {
            name: blank
            for name, blank in blanks.items()
            if name not in adapter and self._adapter.base_name(name) not in skipped
        }
        shapes = {key: blank.shape for key, blank in self.stored(blanks).items()}
        groups, waiting = [], {}
        for name, blank in blanks.items():
            waiting[name] = blank
            # A conversion that lacks some of its inputs may fail in any way.
            with contextlib.suppress(Exception):
                if all(shapes.get(key) == each.shape for key, each in self.stored(waiting).items()):
                    groups.append(list(waiting))
                    waiting = {}
        if waiting:
            raise CheckpointError(f"transformers cannot save {first_few(list(waiting))} apart from the rest")
        return groups

    def stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        plain = {self._adapter.base_name(name): tensor for name, tensor in tensors.items()}
        return revert_weight_conversion(self.model, plain)

    def obstacle(self, name: str) -> str:
        name = self._adapter.base_name(name)
        path = name.rpartition(".")[0]
        parent, _, leaf = path.rpartition(".")
        if name in self._ties.values():
            return "they are tied to other weights"
        if path in self._heads or (leaf in _ROUTERS and f"{parent}.experts" in self._modules):
            return "servers keep heads and routers so"
        return ""

    def kept_modules(self, fp8_names: Collection[str]) -> list[str]:
        """Loaders look for some modules under their names in the model, and not in the files."""
        in_fp8 = {self._adapter.base_name(name).rpartition(".")[0] for name in fp8_names}
        return [
            path
            for path, module in self._modules.items()
            if (isinstance(module, nn.Linear) or path.endswith(".experts"))
            and not isinstance(module, nn.ModuleList | nn.ModuleDict)
            and path not in in_fp8
            and not self._adapter.owns(path)
        ]

    def adapter_names(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self._adapter.owns(name)]

    def add_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self._adapter.save(folder, tensors)

    def add_files(self, folder: Path) -> None:
        if self.model.can_generate():
            self.model.generation_config.save_pretrained(folder)
        if self.model._auto_class is not None:
            custom_object_save(self.model, folder)
            if self.model.config._auto_class is not None:
                custom_object_save(self.model.config, folder)
