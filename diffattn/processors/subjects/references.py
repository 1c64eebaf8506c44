"""The keys and values of reference pictures, for a generation to attend to as ExtraKeys."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from diffattn.extend import Call, Evaluation, Layer


class References:
    """Pictures that pass through the denoiser beside a generation, as noisy as its latents.

    All outputs and guidance branches share them, so each costs one row in each step.
    """

    def __init__(
        self, now: Evaluation, pictures: Sequence[Image.Image], captions: Sequence[str]
    ) -> None:
        self._clean = torch.cat([*map(now.encode_picture, pictures)])
        # Not an output's own noise, or outputs would depend on the others in their batch.
        noise = torch.randn(self._clean.shape[1:], generator=torch.Generator().manual_seed(0))
        self._noise, self._text = noise.to(self._clean), now.encode(captions)
        self._index: int | None = None
        self._seen: dict[tuple[Layer, int], tuple[Tensor, Tensor]] = {}

    def follow(self, now: Evaluation) -> None:
        """Bring them to this evaluation's timestep. Call it in `before_evaluation`."""
        if self._index != now.inputs.index:
            self._index = now.inputs.index
            rows = now.inputs.only("positive").take([0] * len(self._clean))
            noised = now.schedule.noised(self._clean, self._noise, self._index)
            now.watch(rows.with_text(self._text).with_latents(noised), self._keep)

    def at(self, call: Call, reference: int) -> tuple[Tensor, Tensor]:
        """The keys and values of one picture's tokens in this layer: (1, heads, tokens, dim)."""
        return self._seen[call.layer, reference]

    def _keep(self, call: Call) -> None:
        a = call.attention
        for row, k, v in zip(call.batch.rows, a.k, a.v, strict=True):
            self._seen[call.layer, row.prompt] = k[None, :, call.picture], v[None, :, call.picture]
