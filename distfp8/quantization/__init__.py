"""Quantizers, `Float8Tensor` and plans. They know no layer and no recipe."""
