"""Sparse attention functions on plain tensors, which need only torch."""

from diffattn.kernels.api import block_sparse_attention, piecewise_attention

__all__ = ["block_sparse_attention", "piecewise_attention"]
