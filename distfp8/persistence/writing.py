"""The planner and the storage that `torch.distributed.checkpoint.save` runs."""

import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from distfp8.persistence.errors import CheckpointError, world
from distfp8.persistence.items import Item, fingerprint
from distfp8.persistence.manifest import Chunk, Entry, Manifest, data_file, of_rank
from distfp8.persistence.placement import Placement
from distfp8.persistence.storage import FixedStorage, completed
from distfp8.persistence.values import bytes_of, on_host


class _ItemInfo(NamedTuple):
    """What the coordinator needs to know of an Item."""

    dtype: str
    placement: Placement
    fingerprint: bytes
    per_rank: bool


def _are_one_tensor(infos: list[_ItemInfo]) -> bool:
    """Whether the ranks hold parts of one tensor, and those that hold the same part agree on it."""
    if any(info.per_rank for info in infos) or len({(i.dtype, i.placement.shape) for i in infos}) > 1:
        return False
    return len(set(infos)) == len({info.placement for info in infos})


def _write_items(name: str, placement: Placement, entry: Entry) -> list[WriteItem]:
    properties, shape = TensorProperties(entry.torch_dtype), torch.Size(placement.shape)
    return [
        WriteItem(
            MetadataIndex(name, box.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(ChunkStorageMetadata(box.offsets, box.sizes), properties, shape),
        )
        for box in placement.boxes()
    ]


class Planner(DefaultSavePlanner):
    """Names the blocks that each rank holds. torch then picks one writer for each, and checks the cover."""

    def __init__(self, items: dict[str, Item]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.items = items
        # Filled on the coordinator.
        self.entries: dict[str, Entry] = {}
        self.by_rank: dict[str, list[int | None]] = {}

    def create_local_plan(self) -> SavePlan:
        alone = world()[1] == 1
        infos = {
            name: _ItemInfo(
                item.dtype, item.placement, b"" if alone else fingerprint(item.local), item.per_rank
            )
            for name, item in self.items.items()
        }
        return SavePlan([], planner_data=infos)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        infos: dict[str, dict[int, _ItemInfo]] = defaultdict(dict)
        for rank, plan in enumerate(all_plans):
            for name, info in plan.planner_data.items():
                infos[name][rank] = info
        plans = [SavePlan([]) for _ in all_plans]
        for name, of_ranks in infos.items():
            for rank, stored, placement in self._places(name, of_ranks, len(plans)):
                entry = self.entries.setdefault(stored, Entry(of_ranks[rank].dtype, placement.shape, []))
                plans[rank].items.extend(_write_items(stored, placement, entry))
        plans, _ = super().create_global_plan(plans)
        # Every rank gets this back, and needs no more of it.
        return plans, Metadata({}, planner_data=list(self.by_rank))

    def _places(self, name: str, infos: dict[int, _ItemInfo], size: int) -> list[tuple[int, str, Placement]]:
        if _are_one_tensor(list(infos.values())):
            return [(rank, name, info.placement) for rank, info in infos.items()]
        first: dict[_ItemInfo, int] = {}
        self.by_rank[name] = [first.setdefault(infos[r], r) if r in infos else None for r in range(size)]
        return [(r, of_rank(r, name), Placement.whole(i.placement.local_shape)) for i, r in first.items()]

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        name, offsets = write_item.index.fqn, write_item.index.offset
        if name not in self.items:
            return self.items[name.removeprefix(of_rank(world()[0], ""))].local
        return self.items[name].block_at(offsets)


class Writer(FixedStorage, StorageWriter):
    """Raw bytes with checksums, in one file for each rank. torch's own storage has pickles and no checks."""

    def __init__(self, data: Path, planner: Planner) -> None:
        self.data, self.planner = data, planner
        self.manifest: Manifest | None = None

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        rank, results = world()[0], []
        if not self.data.is_dir():
            raise CheckpointError("the folder that rank 0 made is not there: all ranks must share its disk")
        with open(data_file(self.data, rank), "wb") as file:
            for item in plan.items:
                assert item.tensor_data is not None
                content, place = bytes_of(on_host(self.planner.resolve_data(item))), item.tensor_data.chunk
                chunk = Chunk(list(place.offsets), list(place.sizes), rank, file.tell(), zlib.crc32(content))
                file.write(content)
                results.append(WriteResult(item.index, len(content), chunk))
            file.flush()
            os.fsync(file.fileno())
        return completed(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        for written in results:
            for result in written:
                self.planner.entries[result.index.fqn].chunks.append(result.storage_data)
        sizes = [sum(result.size_in_bytes for result in written) for written in results]
        self.manifest = Manifest(self.data, sizes, self.planner.entries, self.planner.by_rank)

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        pass
