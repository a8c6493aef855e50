"""Quantizers, `Float8Tensor` and plans. They know no layer and no recipe."""

from distfp8.quantization import cast_operator  # noqa: F401
