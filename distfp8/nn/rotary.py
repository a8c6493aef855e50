"""`distfp8.RotaryPositionEmbedding`."""

import torch
from torch import Tensor, nn


class RotaryPositionEmbedding(nn.Module):
    """Makes a `TransformerLayer`'s `rotary_pos_emb`. `rotary_percent` of a head's `dim` channels turn."""

    def __init__(self, dim: int, rotary_percent: float = 1.0, *, rotary_base: float = 10000.0) -> None:
        super().__init__()
        self.dim, self.rotary_base = int(dim * rotary_percent), rotary_base
        if not 0 < self.dim <= dim or self.dim % 2:
            raise ValueError(f"the channels that turn must be an even number up to {dim}, not {self.dim}")
        # Only tells the device. A table would lose its precision in `.to(dtype)`, and its values on "meta".
        self.register_buffer("_place", torch.empty(0), persistent=False)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """fp32 angles of shape [max_seq_len, 1, 1, channels that turn]."""
        device = self.get_buffer("_place").device
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float64, device=device) / self.dim
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float64, device=device)
        # Whole turns go first, so that late positions are as exact in fp32 as early ones.
        angles = (positions[:, None] * self.rotary_base**-exponents).remainder(2 * torch.pi).float()
        return torch.cat((angles, angles), -1)[:, None, None]
