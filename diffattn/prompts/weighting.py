"""Weights on a text's embeddings, as other tools apply them."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diffattn.errors import PromptError
from diffattn.prompts.tokens import TokenizedPrompt

ROUNDING = 1e-3  # relative


def weighted(z: Tensor, prompts: Sequence[TokenizedPrompt], empty: Callable[[], Tensor]) -> Tensor:
    """Return one prompt's embeddings `z`, (tokens, channels), with its markup's weights applied.

    `empty()` gives the embeddings of the empty prompt.
    """
    z = z.clone()
    for each in (x for x in prompts if x.prompt.weights_embeddings):
        table = [1.0] * len(z)
        for mark in set(each.prompt.marks()):
            for position in each.positions(mark):
                table[position] *= mark.weight
        own = (slice(each.rows.start, each.rows.stop), each.channels)
        given, w = z[own].float(), _column(tuple(table), z.device)[own[0], None]
        if each.prompt.weighting == "a1111":
            parts = zip(*(x.split(each.window or len(x)) for x in (given, w * given)), strict=True)
            z[own] = torch.cat([_with_mean_of(old, new) for old, new in parts])
        elif empty().shape == z.shape:
            z[own] = torch.lerp(empty()[own].to(given), given, w)
        else:
            raise PromptError(
                f'weighting="{each.prompt.weighting}" needs the empty prompt at the same length, '
                'which this model does not give. Use "attention".'
            )
    return z


def _with_mean_of(old: Tensor, new: Tensor) -> Tensor:
    has_mean = new.mean().abs() > ROUNDING * new.std()  # after a bare layer norm it has none
    return new * torch.where(has_mean, old.mean() / new.mean(), 1)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _column(weights: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the weights as a cached tensor, since an upload in every step would stall a GPU."""
    return torch.tensor(weights, device=device)
