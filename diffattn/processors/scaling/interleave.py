"""Interleaving: a large picture as n × n small ones, each of every n-th latent cell.

All have the positions of training, and attend to each other. A token of each stands beside those of
the others that cover the same place, so that the grid of tokens still lies over the picture.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Bias, Call, Evaluation


def interleave(now: Evaluation, n: int) -> None:
    _, rows, columns = now.geometry.grid
    patch = now.family.patch(now.geometry.config)[1]
    if rows % n or columns % n:
        raise SettingError(
            f"{now.log.processor} interleaves {n} × {n} pictures here, so the width and the height "
            f"must be multiples of {n * patch * now.geometry.vae_stride[1]} pixels."
        )

    def to_tokens(forward: Callable[[Tensor], Tensor], latents: Tensor) -> Tensor:
        cells = latents.unflatten(3, (-1, n)).unflatten(2, (-1, n))
        tokens = forward(torch.einsum("bcyixj->bijcyx", cells).flatten(0, 2))
        tokens = tokens.reshape(len(latents), n, n, rows // n, columns // n, -1)
        return torch.einsum("bijyxd->byixjd", tokens).flatten(1, 4)

    def to_cells(forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        out = forward(tokens)
        cells = out.reshape(len(out), rows // n, n, columns // n, n, patch, patch, -1)
        cells = torch.einsum("byixjuvc->byuixvjc", cells)
        patches = cells.reshape(len(out), rows, patch, columns, patch, -1).transpose(2, 3)
        return patches.reshape(out.shape)

    for name, wrapper in zip(now.family.patch_ends or (), (to_tokens, to_cells), strict=True):
        now.around(now.denoiser.get_submodule(name), wrapper)


def text_restored(call: Call, n: int) -> Bias:
    """Each place has n² keys now, so the text's count n² times too."""
    amount = torch.full((1, 1, 1, 1), 2 * math.log(n), device=call.attention.q.device)
    return Bias(tuple(range(call.text.start, call.text.stop)), amount)
