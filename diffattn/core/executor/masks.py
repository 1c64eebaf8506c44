"""Masks over all pairs of tokens that say no more than which tokens are padding."""

from dataclasses import replace

import torch
from torch import Tensor

from diffattn.extend import AttentionInputs, Channels


def with_mask_of_keys(a: AttentionInputs) -> AttentionInputs:
    """A boolean mask m_q ∧ m_k as m_k. Only the padding's own results change."""
    if a.mask is None or a.mask.dtype != torch.bool or (kept := _factor(a)) is None:
        return a
    return replace(a, mask=kept[:, :, None])


def added_product(a: AttentionInputs) -> Channels | None:
    """A mask m_q · m_k of zeros and ones that is added to the logits, as one more channel."""
    if a.mask is None or a.mask.dtype == torch.bool or (kept := _factor(a)) is None:
        return None
    column = kept[..., None].float()
    return Channels(column, column)


def _factor(a: AttentionInputs) -> Tensor | None:
    """The m of which the mask is the outer product, if it is one: (rows, 1, tokens)."""
    mask, tokens = a.mask, a.k.shape[2]
    if mask is None or mask.ndim != 4 or mask.shape[1:] != (1, tokens, tokens) or tokens == 1:
        return None
    kept = mask.diagonal(dim1=2, dim2=3)
    if not any(("product", mask.shape, answer) in a.checked for answer in (True, False)):
        # A mask of zeros hides nothing, and would say nothing of the layer's later masks.
        holds = torch.equal(mask, kept[..., None] * kept[:, :, None]) and bool(kept.any())
        a.checked.add(("product", mask.shape, holds))
    return kept if ("product", mask.shape, True) in a.checked else None
