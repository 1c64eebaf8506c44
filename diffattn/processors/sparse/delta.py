import functools
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import PositiveInt

from diffattn.extend import (
    Approximation,
    Call,
    Correct,
    Correction,
    Edit,
    Processor,
    exact_attention,
    picture_of,
)
from diffattn.families.base import Kind
from diffattn.kernels.token_order import block_size_for, cached_tile_order


class Delta(Processor):
    """Correct another sparse method by the error that it makes on a few exact queries.

    o_t = o_sparse,t + (o_dense,a − o_sparse,a), where a is the anchor of t's group. The groups
    follow the other method's blocks. After Delta Attention (arXiv 2505.11254).
    """

    stride: PositiveInt | None = None
    """Queries per anchor; the cost is dense attention's over this. By default a block's size."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def required_kernel(self) -> Literal["another's"]:
        return "another's"

    def edits(self, call: Call) -> Iterator[Edit]:
        yield Correct(functools.partial(self._correct, call))

    def _correct(self, call: Call, sparse: Approximation) -> Correction:
        a, (grid, own) = sparse.attention, picture_of(call)
        stride = self.stride or block_size_for(own.stop - own.start)
        order = sparse.query_order
        order = own.start + cached_tile_order(grid, stride, a.q.device) if order is None else order
        order = order.long().expand(*a.q.shape[:2], -1)
        anchors = order[..., ::stride, None]
        exact = exact_attention(a, a.q.take_along_dim(anchors, 2))[0]
        errors = exact - sparse.out.take_along_dim(anchors, 2)
        return Correction(own, 1.0, errors.take_along_dim(order.argsort()[..., None] // stride, 2))
