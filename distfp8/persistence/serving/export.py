"""Exports a model that may be sharded: all ranks walk its tensors together, and rank 0 writes."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from distfp8.persistence.errors import (
    CheckpointError,
    checked_folder,
    first_few,
    gather,
    sharing_errors,
    world,
)
from distfp8.persistence.inventory import Inventory
from distfp8.persistence.serving.formats import FP8_FORMATS
from distfp8.persistence.serving.gathering import WholeTensors, entries_of_all_ranks, from_first_rank
from distfp8.persistence.serving.report import ExportReport
from distfp8.persistence.serving.served_model import ServedModel
from distfp8.persistence.serving.trained_weights import SPLIT_BLOCKS, TrainedWeight, trained_weights
from distfp8.persistence.serving.writer import FolderWriter


def _row_blocks(tensors: Iterable[Tensor], height: int) -> set[tuple[float, ...]]:
    """Each block of rows, known by its first column."""
    columns = (column for each in tensors for column in each[..., 0].reshape(-1, each.shape[-2]).tolist())
    return {tuple(column[at : at + height]) for column in columns for at in range(0, len(column), height)}


class _GroupWriter:
    """Rank 0's part: turns each group of the model's tensors into stored ones, and says what it did."""

    def __init__(self, writer: FolderWriter, served: ServedModel, weights: dict[str, TrainedWeight]) -> None:
        self._writer, self._served, self._weights = writer, served, weights
        self._height = FP8_FORMATS[writer.report.format].block.rows or 1
        self._fp8_names: set[str] = set()
        self._unseen = dict.fromkeys(weights)
        self._remarks: dict[str, list[str]] = defaultdict(list)

    def _trained(self, names: Iterable[str]) -> list[str]:
        """Those that ran in FP8."""
        trained = [name for name in names if name in self._weights]
        for name in trained:
            del self._unseen[name]
        return trained

    def _obstacle(self, names: list[str], tensors: dict[str, Tensor]) -> str:
        if len({self._weights.get(name) for name in names}) > 1:
            return "they are stored in one tensor with weights that run in another way"
        for name in names:
            if obstacle := self._weights[name].obstacle or self._served.obstacle(name):
                return obstacle
        blanks = self._served.stored({name: tensor.to("meta") for name, tensor in tensors.items()})
        if any(
            each.ndim > 1 and (each.ndim > 2 or not key.endswith("weight")) for key, each in blanks.items()
        ):
            return "this model's files do not hold them as the weights of linear layers"
        return ""

    def add(self, tensors: dict[str, Tensor]) -> None:
        names = [name for name, tensor in tensors.items() if tensor.ndim > 1]
        trained = self._trained(names)
        obstacle = self._obstacle(names, tensors) if trained else ""
        if obstacle:
            self._remarks[f"Trained in FP8 but stored in high precision, because {obstacle}"] += trained
        if trained and not obstacle:
            self._add_in_fp8(names, tensors, self._weights[names[0]])
        else:
            for key, tensor in self._served.stored(tensors).items():
                self._writer.add(key, tensor, False)

    def _add_in_fp8(self, names: list[str], tensors: dict[str, Tensor], weight: TrainedWeight) -> None:
        self._fp8_names.update(names)
        matrices = {name: tensors[name].to(weight.dtype or tensors[name].dtype) for name in names}
        blocks = _row_blocks(matrices.values(), self._height)
        for key, tensor in self._served.stored(tensors | matrices).items():
            self._writer.add(key, tensor, tensor.ndim == 2, weight.rule)
            if tensor.ndim != 2:
                continue
            # The files may split, join or reorder the rows that training took as one matrix.
            if weight.difference or not _row_blocks([tensor], self._height) <= blocks:
                self._remarks[f"Rounded anew, because {weight.difference or SPLIT_BLOCKS}"].append(key)
            else:
                self._writer.report.as_trained.add(key)

    def add_adapter(self, tensors: dict[str, Tensor]) -> None:
        self._served.add_adapter(self._writer.staging_path, tensors)
        self._writer.warn(
            "The adapter is stored beside the base weights, because merging it into FP8 would give another "
            "model. vLLM must be given it as a LoRA. transformers applies it only if peft is installed"
            + ", and needs dequantize=True" * (self._writer.report.format == "compressed-tensors")
            + "."
        )
        if converted := self._trained(tensors):
            self._remarks["Trained in FP8 but stored in high precision, as all adapters are"] += converted

    def commit(self, left_out: list[str]) -> None:
        if left_out:
            self._writer.warn(f"Left out, because they are not weights: {first_few(left_out)}.")
        if self._unseen:
            self._remarks["Trained in FP8 but not stored, because they are tied"] += self._unseen
        self._writer.kept += self._served.kept_modules(self._fp8_names)
        notes = [f"{remark}: {first_few(names)}." for remark, names in self._remarks.items()]
        self._writer.report.notes += notes + self._served.notes
        self._writer.commit()


def _check_arguments(format: str, tokenizer: Any, max_shard_bytes: int) -> None:
    if format not in FP8_FORMATS:
        raise CheckpointError(f"format must be {' or '.join(map(repr, FP8_FORMATS))}, not {format!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise CheckpointError(f"tokenizer must have save_pretrained, which {type(tokenizer).__name__} lacks")
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise CheckpointError(f"max_shard_bytes must be a positive integer, not {max_shard_bytes!r}")


def _write(writer: FolderWriter | None, served: ServedModel, inventory: Inventory, format: str) -> None:
    """`writer` is None on all ranks but the first."""
    with sharing_errors():
        ours, grouped = trained_weights(inventory, FP8_FORMATS[format]), served.grouped_names(inventory)
    served.grouped = {name for name, _ in entries_of_all_ranks(dict.fromkeys(grouped, True))}
    weights: dict[str, TrainedWeight] = {}
    for name, weight in entries_of_all_ranks(ours):
        # Only some ranks may see that a shard begins inside a block.
        if weight.difference or name not in weights:
            weights[name] = weight
    if not weights:
        raise CheckpointError("the model has no FP8 layer: call distfp8.convert first")
    whole = WholeTensors(inventory)
    with sharing_errors():
        plan = (served.groups(whole.blanks), served.adapter_names(whole.blanks)) if writer else ([], [])
    groups, adapter = from_first_rank(plan)
    group_writer = _GroupWriter(writer, served, weights) if writer else None

    def visit(names: list[str], write: Callable[[_GroupWriter, Any], None]) -> None:
        tensors = {name: whole.fetch(name) for name in names}
        with sharing_errors():
            if group_writer:
                write(group_writer, tensors)

    if adapter:
        visit(adapter, _GroupWriter.add_adapter)
    for names in groups:
        visit(names, _GroupWriter.add)
    with sharing_errors():
        if group_writer:
            group_writer.commit(left_out=list(inventory.values))


def export(
    serve: Callable[[], ServedModel],
    path: str | os.PathLike[str],
    format: str,
    tokenizer: Any,
    max_shard_bytes: int,
) -> ExportReport:
    writer = None
    try:
        with checked_folder("export", path) as folder:
            with sharing_errors():
                _check_arguments(format, tokenizer, max_shard_bytes)
                served = serve()
                inventory = Inventory(served.model)
                if world()[0] == 0:
                    writer = FolderWriter(folder, format, served.config, max_shard_bytes)
                    # First, so that a failure here does not cost the whole export.
                    served.add_files(writer.staging_path)
                    if tokenizer is not None:
                        tokenizer.save_pretrained(writer.staging_path)
            if len(set(gather(format))) > 1:
                raise CheckpointError("the ranks were given different formats")
            _write(writer, served, inventory, format)
    finally:
        if writer is not None:
            writer.discard()
    report = from_first_rank(writer.report if writer else None)
    assert report is not None
    return report
