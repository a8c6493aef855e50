"""A tensor-parallel MLP stack with an outlier planted in one layer on one rank. See docs/walkthrough.md.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/find_an_outlier.py runs/before
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import distfp8
from distfp8 import debug, recipe

BLOCKS, WIDTH, HIDDEN, TOKENS, STEPS = 6, 64, 256, 128, 30
BAD_BLOCK, BAD_RANK, BAD_UNIT, BAD_FROM_STEP, OUTLIER = 3, 1, 7, 12, 1e6

OPERANDS = ["activation", "weight", "gradient"]
LOG_STATISTICS = {
    "statistics": {
        "enabled": True,
        "layers": {"layer_types": ["all"]},
        "transformer_engine": {
            "LogTensorStats": {"enabled": True, "tensors": OPERANDS, "stats": ["cur_amax", "mean", "std"]},
            "LogFp8TensorStats": {
                "enabled": True,
                "tensors": OPERANDS,
                "stats": ["underflows%", "overflows%", "mse", "fp8_current_scaling_underflows%"],
            },
        },
    }
}


class Block(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.has_outlier = index == BAD_BLOCK and dist.get_rank() == BAD_RANK
        self.whole_w1 = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5
        self.whole_w2 = torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
        # fc2 ignores the unit that goes wild, so whatever harm it does is done through the FP8 scale.
        self.whole_w2[:, BAD_RANK * HIDDEN // 2 + BAD_UNIT] = 0

        name, group = f"blocks.{index}", dist.group.WORLD
        self.fc1 = distfp8.Linear(
            WIDTH, HIDDEN, bias=False, parallel_mode="column", tp_group=group, name=f"{name}.fc1"
        )
        self.fc2 = distfp8.Linear(
            HIDDEN, WIDTH, bias=False, parallel_mode="row", tp_group=group, name=f"{name}.fc2"
        )
        with torch.no_grad():
            self.fc1.weight.copy_(self.whole_w1.chunk(2, dim=0)[dist.get_rank()])
            self.fc2.weight.copy_(self.whole_w2.chunk(2, dim=1)[dist.get_rank()])

    def forward(self, x: Tensor, step: int) -> Tensor:
        hidden = F.gelu(self.fc1(F.layer_norm(x, [WIDTH])))
        if self.has_outlier and step >= BAD_FROM_STEP:
            hidden = hidden.index_fill(1, torch.tensor([BAD_UNIT]), OUTLIER)
        return x + self.fc2(hidden)

    def exact(self, x: Tensor) -> Tensor:
        """The same block in fp32, on one process."""
        return x + F.gelu(F.layer_norm(x, [WIDTH]) @ self.whole_w1.T) @ self.whole_w2.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log_dir")
    parser.add_argument("--config", help="a debug config (default: log statistics and change nothing)")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        parser.error("run this on 2 ranks")
    debug.initialize(config_file=args.config or LOG_STATISTICS, log_dir=args.log_dir)
    torch.manual_seed(0)
    blocks = [Block(index) for index in range(BLOCKS)]

    for step in range(STEPS):
        y = exact = torch.randn(TOKENS, WIDTH)
        with distfp8.autocast(recipe=recipe.DelayedScaling(margin=1)):
            for block in blocks:
                y, exact = block(y, step), block.exact(exact)
        F.mse_loss(y, torch.randn_like(y)).backward()
        debug.step()
        if dist.get_rank() == 0 and step % 10 == 9:
            error = (y.detach() - exact).norm() / exact.norm()
            print(f"step {step:2}: the output is {error:.1%} away from fp32")

    debug.end_debug()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
