"""Fills each rank's shards with the weights that `model.init_from` names."""

from pathlib import Path

import torch
from torch import Tensor, nn

from distfp8 import CheckpointError
from distfp8.config_files import ConfigError
from distfp8.persistence.errors import sharing_errors
from distfp8.persistence.inventory import Inventory
from distfp8.persistence.manifest import read_manifest
from distfp8.persistence.model_state import MODEL
from distfp8.persistence.placement import Box, block
from distfp8.persistence.reading import Source
from distfp8.train.config.schema import ModelConfig
from distfp8.train.errors import on_rank_0
from distfp8.train.pretrained.names import Parts, Rows, parameter_parts
from distfp8.train.pretrained.stored_weights import StoredWeights
from distfp8.train.saved_runs import find_run


def _read_box(weights: StoredWeights, parts: Parts, box: Box) -> Tensor:
    wanted, *columns = (slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))
    pieces, position = [], 0
    for key, start, length in parts.rows:
        low, high = max(wanted.start - position, 0), min(wanted.stop - position, length)
        if low < high:
            pieces.append(weights.read(key, slice(start + low, start + high), *columns))
        position += length
    return torch.cat(pieces)


def _check_tied_head(weights: StoredWeights, inventory: Inventory) -> None:
    held = inventory.tensors["embedding.weight"]
    head = Parts([Rows("lm_head.weight", 0, held.placement.shape[0])])
    for box in held.placement.boxes():
        ours = block(held.local, box.local_offsets, box.sizes).cpu()
        if not torch.equal(_read_box(weights, head, box).to(ours.dtype), ours):
            raise CheckpointError(
                "its config ties the embedding and the head, but its files have two weights"
            )


def _from_model(source: str, config: ModelConfig, inventory: Inventory) -> None:
    with sharing_errors():
        weights = StoredWeights(source, config)
        for name, parts in parameter_parts(config).items():
            held = inventory.tensors[name]
            for box in held.placement.boxes():
                block(held.local, box.local_offsets, box.sizes).copy_(_read_box(weights, parts, box))
        if config.tie_embeddings and "lm_head.weight" in weights.tensors:
            _check_tied_head(weights, inventory)


def _from_checkpoint(checkpoint: Path, config: ModelConfig, inventory: Inventory) -> None:
    """Not `load_checkpoint`: the scales belong to the earlier run's recipe and batches."""
    with sharing_errors():
        source, copies = Source(read_manifest(checkpoint), same_layout=False), []
        for name in parameter_parts(config):
            held = inventory.tensors[name]
            if (stored := source.find(MODEL + name)) is None:
                raise CheckpointError(f"it lacks {name}")
            copies.append((held.local, source.request(stored, held.placement)))
    source.fetch()
    for target, staged in copies:
        target.copy_(staged)


@torch.no_grad()
def load_weights(model: nn.Module, config: ModelConfig, source: str) -> str:
    """Collective. Returns where the weights came from."""
    # One rank chooses, because the earlier run may still be saving checkpoints.
    run = on_rank_0(lambda: find_run(source))
    origin, inventory = source if run is None else str(run.checkpoint), Inventory(model)
    try:
        if run is None:
            _from_model(source, config, inventory)
        else:
            _from_checkpoint(run.checkpoint, config, inventory)
    except CheckpointError as error:
        raise ConfigError(f"model.init_from: cannot load {origin}: {error}") from None
    # The tensors are already filled. Layers still need the call, to learn that their weights are new.
    model.load_state_dict(inventory.state)
    return origin
