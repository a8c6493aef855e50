"""A recipe of your own, in one file: blocks of 1x64, and outliers clipped before activations are cast.

python examples/clipped_recipe.py
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import distfp8
from distfp8.recipe import QuantizerRole, Recipe


class ClippingQuantizer(distfp8.Quantizer):
    def __init__(self, limit: float) -> None:
        super().__init__(torch.float8_e4m3fn, block_shape=(1, 64))
        self.limit = limit

    def quantize(self, tensor: Tensor, **options: object) -> Tensor:
        return super().quantize(tensor.clamp(-self.limit, self.limit), **options)


@dataclass(frozen=True)
class ClippedBlockScaling(Recipe):
    limit: float = 6.0

    def quantizer(self, role: QuantizerRole) -> distfp8.Quantizer | None:
        if role.name == "head":
            return None  # High precision.
        if role.tensor_type == "input":
            return ClippingQuantizer(self.limit)
        return distfp8.Quantizer(torch.float8_e4m3fn, block_shape=(1, 64))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, module in {"hidden": nn.Linear(64, 128), "gelu": nn.GELU(), "head": nn.Linear(128, 1)}.items():
        model.add_module(name, module)
    distfp8.convert(model, ClippedBlockScaling())
    optimizer, x = torch.optim.AdamW(model.parameters(), lr=1e-2), torch.randn(256, 64)
    for step in range(41):
        loss = nn.functional.mse_loss(model(x), x[:, :1].abs())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
