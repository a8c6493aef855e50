"""Finds this rank's share of a checkpoint, and has `torch.distributed.checkpoint.load` fetch it."""

import itertools
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, LoadPlanner, Metadata, StorageReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from distfp8.persistence.errors import CheckpointError, sharing_dcp_errors, world
from distfp8.persistence.items import Item
from distfp8.persistence.manifest import Entry, Manifest, of_rank
from distfp8.persistence.placement import Placement, block
from distfp8.persistence.storage import FixedStorage, completed


class Source:
    """A checkpoint as one rank sees it. `same_layout`: each rank holds the shards that it saved."""

    def __init__(self, manifest: Manifest, same_layout: bool) -> None:
        self.manifest, self.same_layout = manifest, same_layout
        # Names for which this rank got another rank's version.
        self.from_first_rank: list[str] = []
        self._wanted: dict[str, Item] = {}

    def names(self, prefix: str) -> list[str]:
        """Those that any rank saved under `prefix`, without it."""
        names = itertools.chain(self.manifest.entries, self.manifest.by_rank)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def find(self, name: str, or_first_rank: bool = False) -> str | None:
        """The entry that holds this rank's `name`. `or_first_rank` applies if the ranks differed."""
        if name not in self.manifest.by_rank:
            return name if name in self.manifest.entries else None
        if self.same_layout:
            owner = self.manifest.by_rank[name][world()[0]]
            return None if owner is None else of_rank(owner, name)
        if not or_first_rank:
            raise CheckpointError(
                f"{name} was saved rank by rank, because the ranks did not hold parts of one tensor, so it "
                "loads only in the layout that saved it"
            )
        self.from_first_rank.append(name)
        return self.manifest.versions(name)[0]

    def value(self, name: str, or_first_rank: bool = False) -> Any:
        stored = self.find(name, or_first_rank)
        if stored is None:
            raise CheckpointError(f"it holds no {name}")
        return self.manifest.read_whole(stored)

    def placed(self, name: str, stored: str, placement: Placement) -> Placement:
        """Where a tensor lies in its entry. A rank's own version holds its shard and no more."""
        return placement if stored == name else Placement.whole(placement.local_shape)

    def request(self, stored: str, placement: Placement) -> Tensor:
        """A host tensor that `fetch` fills."""
        dtype = self.manifest.entries[stored].torch_dtype
        buffer = torch.empty(placement.local_shape, dtype=dtype, device="cpu")
        self._wanted[stored] = Item.of_tensor(buffer, placement)
        return buffer

    def fetch(self) -> None:
        """Collective."""
        wanted, self._wanted = self._wanted, {}
        reader = _Reader(self.manifest, list(wanted))
        with sharing_dcp_errors():
            dcp.load({}, storage_reader=reader, planner=_Planner(wanted), no_dist=world()[1] == 1)


class _Planner(DefaultLoadPlanner):
    def __init__(self, wanted: dict[str, Item]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.wanted = wanted

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        reads = []
        for name, item in self.wanted.items():
            stored = self.metadata.state_dict_metadata[name]
            assert isinstance(stored, TensorStorageMetadata)
            ours = [ChunkStorageMetadata(box.offsets, box.sizes) for box in item.placement.boxes()]
            reads += create_read_items_for_chunk_list(name, stored, ours)
        return LoadPlan(reads)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.wanted[index.fqn].block_at(index.offset)


def _described(entry: Entry) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in entry.chunks]
    return TensorStorageMetadata(TensorProperties(entry.torch_dtype), torch.Size(entry.shape), chunks)


class _Reader(FixedStorage, StorageReader):
    def __init__(self, manifest: Manifest, names: list[str]) -> None:
        self.manifest, self.names = manifest, names

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: _described(self.manifest.entries[name]) for name in self.names})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for index, reads in itertools.groupby(plan.items, lambda read: read.storage_index):
            assert index.index is not None
            chunk = self.manifest.read_chunk(index.fqn, self.manifest.entries[index.fqn].chunks[index.index])
            for read in reads:
                planner.resolve_tensor(read).copy_(block(chunk, read.storage_offsets, read.lengths))
        return completed(None)

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass
