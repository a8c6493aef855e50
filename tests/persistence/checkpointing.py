"""A small model in every layout, and a reader that knows only what docs/formats.md says."""

import base64
import functools
import json
import zlib

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import distfp8


def manifest(path):
    header, body = (path / "manifest.jsonl").read_bytes().splitlines(keepends=True)
    assert json.loads(header) == {"format": "distfp8 checkpoint", "version": 1, "crc32": zlib.crc32(body)}
    return json.loads(body)


def rewrite_manifest(path, body, version=1):
    text = json.dumps(body).encode() + b"\n"
    header = {"format": "distfp8 checkpoint", "version": version, "crc32": zlib.crc32(text)}
    (path / "manifest.jsonl").write_bytes(json.dumps(header).encode() + b"\n" + text)


def _untag(tagged):
    ((tag, content),) = tagged.items()
    if tag == "tensor":
        return np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1])
    return {"dict": dict, "tuple": tuple, "float": float}[tag](content)


def stored(path):
    """Every entry, whole."""
    index, found = manifest(path), {}
    for name, entry in index["entries"].items():
        dtype = np.dtype("u1" if entry["dtype"] == "json" else entry["dtype"])
        whole, writes = np.zeros(entry["shape"], dtype), np.zeros(entry["shape"], int)
        for chunk in entry["chunks"]:
            file = path / index["data"] / f"rank-{chunk['rank']}.bin"
            part = np.fromfile(file, dtype, int(np.prod(chunk["sizes"])), offset=chunk["start"])
            assert zlib.crc32(part.tobytes()) == chunk["crc32"]
            where = tuple(slice(o, o + n) for o, n in zip(chunk["offsets"], chunk["sizes"], strict=True))
            whole[where] = part.reshape(chunk["sizes"])
            writes[where] += 1
        assert (writes == 1).all(), name
        is_json = entry["dtype"] == "json"
        found[name] = json.loads(whole.tobytes(), object_hook=_untag) if is_json else torch.from_numpy(whole)
    return found


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def snapshot(model, optimizer=None):
    """Copies of all that this rank holds."""
    tensors = {key: value for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    for index, state in optimizer.state_dict()["state"].items() if optimizer else ():
        tensors |= {f"{index}/{key}": value for key, value in state.items()}
    return {key: (t.to_local() if isinstance(t, DTensor) else t).clone() for key, t in tensors.items()}


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


class Gated(nn.Module):
    """`fc1` holds [gate; up] on each rank. FSDP2 splits `head` unevenly, and `gain` into empty shards."""

    def __init__(self, tp_group=None):
        super().__init__()
        column, row = ("column", "row") if tp_group else (None, None)
        self.fc1 = distfp8.Linear(6, 24, parallel_mode=column, tp_group=tp_group, name="fc1")
        self.fc2 = distfp8.Linear(12, 6, parallel_mode=row, tp_group=tp_group, name="fc2")
        self.head = nn.Linear(6, 5)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.tensor(0))
        self._tag_parameters()

    def _tag_parameters(self):
        self.fc1.weight.partition_stride = self.fc1.bias.partition_stride = 2

    def forward(self, x, is_first_microbatch=None):
        self.calls += 1
        gate, up = self.fc1(x, is_first_microbatch).chunk(2, -1)
        return self.head(self.fc2(F.silu(gate) * up, is_first_microbatch)) * self.gain


def whole_weights():
    generator = torch.Generator().manual_seed(7)
    return {name: torch.randn(p.shape, generator=generator) / 2 for name, p in Gated().named_parameters()}


def tp_shard(name, whole, tp, rank):
    if name.startswith("fc1"):
        return torch.cat([half.chunk(tp)[rank] for half in whole.chunk(2)])
    return whole.chunk(tp, 1)[rank] if name == "fc2.weight" else whole


def build(tp=1, wrapper="", weights=None):
    """(model, AdamW) at this rank's place in a layout. Without `weights`, they are random."""
    mesh = mesh_of(tp) if dist.is_initialized() else None
    model = Gated(mesh.get_group("tp") if tp > 1 else None)
    if weights:
        rank = mesh.get_local_rank("tp") if tp > 1 else 0
        model.load_state_dict(
            {name: tp_shard(name, w, tp, rank) for name, w in weights.items()}, strict=False
        )
    if "fsdp" in wrapper:
        for module in (model.fc1, model.fc2, model):
            fully_shard(module, mesh=mesh["dp"])
    if "ddp" in wrapper:
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def train(model, optimizer, steps, recipe=None, group=None, size=1.0):
    """The losses. All ranks get the same batch, times `size`, so data parallelism changes nothing."""
    losses = []
    for step in steps:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)) * size
        optimizer.zero_grad()
        with distfp8.autocast(recipe is not None, recipe=recipe, amax_reduction_group=group):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
