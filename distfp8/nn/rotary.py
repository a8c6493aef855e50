"""`distfp8.RotaryPositionEmbedding`."""

import torch
from torch import Tensor, nn


class RotaryPositionEmbedding(nn.Module):
    """Makes a `TransformerLayer`'s `rotary_pos_emb`. `rotary_percent` of a head's `dim` channels turn."""

    interleaved = False
    seq_len_interpolation_factor: float | None = None
    pretrained_max_position_embeddings: int | None = None

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if seq_len_interpolation_factor is not None and not seq_len_interpolation_factor > 0:
            raise ValueError(
                f"seq_len_interpolation_factor must be positive, not {seq_len_interpolation_factor}"
            )
        self.interleaved, self.seq_len_interpolation_factor = interleaved, seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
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
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None:
            # A sequence that is longer still is squeezed into the positions that the model has seen.
            positions = positions / (factor if trained is None else max(factor, max_seq_len / trained))
        # Whole turns go first, so that late positions are as exact in fp32 as early ones.
        angles = (positions[:, None] * self.rotary_base**-exponents).remainder(2 * torch.pi).float()
        return (angles.repeat_interleave(2, -1) if self.interleaved else angles.repeat(1, 2))[:, None, None]
