"""Sharing a mean density among a denoiser's layers, by the errors of an earlier step."""

import torch
from torch import Tensor

from diffattn.extend import Layer

LARGEST_RATIO = 4  # between a layer's need and the mean need, either way


class LayerBudget:
    """Gives layers of one shape their densities, each a tensor with one for each row of the batch.

    A layer's error is roughly c / density. The sum of errors is then least when densities are in
    proportion to √c, which is called the layer's need here. Nothing is read back from the device.
    """

    def __init__(self, density: float) -> None:
        self._mean = density
        self._densities: dict[Layer, Tensor] = {}
        self._step, self._needs = 0, dict[Layer, Tensor]()

    def density(self, layer: Layer, step: int) -> float | Tensor:
        if self._needs and step != self._step:
            needs = torch.stack([*self._needs.values()])
            needs = (needs / needs.mean(0)).nan_to_num(1.0).clamp(1 / LARGEST_RATIO, LARGEST_RATIO)
            densities = (self._mean * needs / needs.mean(0)).clamp(max=1)
            self._densities |= zip(self._needs, densities, strict=True)
            self._needs = {}
        return self._densities.get(layer, self._mean)

    def record(self, layer: Layer, step: int, errors: Tensor) -> None:
        """Note the relative errors that the layer had at this step's density."""
        self._needs[layer] = (self.density(layer, step) * errors).sqrt()
        self._step = step
