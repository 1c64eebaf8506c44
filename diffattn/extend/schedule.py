"""Where a scheduler stands, and how much noise its latents hold."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.protocols import Scheduler


class Level(NamedTuple):
    """Gives a noise level, at which latents = alpha · clean + sigma · noise."""

    alpha: float
    sigma: float


class Schedule:
    """Gives a scheduler's noise level at each index of its timesteps, and zero after the last."""

    def __init__(self, scheduler: Scheduler, timestep: Any, is_scaled: bool) -> None:
        """Start at the first pass's `timestep`. `is_scaled` says if `scale_model_input` is used."""
        self.scheduler, self._is_scaled = scheduler, is_scaled
        self._by_sigmas = hasattr(scheduler, "step_index") and hasattr(scheduler, "sigmas")
        self.index: int = getattr(scheduler, "begin_index", None) or 0  # of this evaluation
        if not self._by_sigmas and not self.index:  # image-to-image skips the first ones
            first = timestep.flatten()[0].item() if isinstance(timestep, Tensor) else timestep
            self.index = sum(each > first for each in scheduler.timesteps.tolist())

    def __len__(self) -> int:
        return len(self.scheduler.timesteps)

    def level(self, index: int) -> Level:
        scheduler = self.scheduler
        if index >= len(self):
            return Level(1.0, 0.0)
        if not self._by_sigmas and hasattr(scheduler, "alphas_cumprod"):
            kept = float(scheduler.alphas_cumprod[int(scheduler.timesteps[index])])
            return Level(math.sqrt(kept), math.sqrt(1 - kept))
        if not self._by_sigmas or hasattr(scheduler, "sigmas_interpol"):
            raise ModelError(
                f"Cannot tell the noise levels of {type(scheduler).__name__}. Use another "
                "scheduler, such as DDIM, Euler, DPM-Solver or UniPC."
            )
        sigma = scheduler.sigmas[index]
        if weights := compat.alpha_and_sigma(scheduler, sigma):
            return Level(*weights)
        if self._is_flow:
            share = 1 - float(sigma) if self._runs_backwards else float(sigma)
            return Level(1 - share, share)
        return Level(1.0, float(sigma))

    def progress(self, index: int) -> float:
        """Return the share of the training timesteps that lies before this index's timestep.

        For a scheduler without such a table, return the share of its own steps.
        """
        if (table := getattr(self.scheduler, "alphas_cumprod", None)) is None:
            return index / len(self)
        return 1 - self._timesteps[index] / (len(table) - 1)

    def input_scale(self, index: int) -> float:
        """Return what the pipeline multiplies the latents by, before the denoiser sees them."""
        scheduler = self.scheduler
        if not (self._is_scaled and self._by_sigmas):
            return 1.0
        if hasattr(scheduler, "precondition_inputs"):
            return float(scheduler.precondition_inputs(1.0, scheduler.sigmas[index]))
        if self._is_flow or compat.alpha_and_sigma(scheduler, scheduler.sigmas[index]):
            return 1.0
        return 1 / math.hypot(1, float(scheduler.sigmas[index]))

    def noised(self, clean: Tensor, noise: Tensor, index: int) -> Tensor:
        alpha, sigma = self.level(index)
        return alpha * clean + sigma * noise

    def clean(self, latents: Tensor, prediction: Tensor, index: int) -> Tensor:
        """Return the clean latents that the prediction implies, in the same shape."""
        alpha, sigma = self.level(index)
        kind = self.scheduler.config.get("prediction_type")
        if hasattr(self.scheduler, "precondition_outputs"):
            return self.scheduler.precondition_outputs(latents, prediction, sigma)
        if self._is_flow or kind == "flow_prediction":
            return latents + (sigma if self._counts_up else -sigma) * prediction
        if kind == "v_prediction":
            norm = math.hypot(alpha, sigma)
            return (alpha * latents / norm - sigma * prediction) / norm
        return (latents - sigma * prediction) / alpha if kind == "epsilon" else prediction

    @property
    def can_shift(self) -> bool:
        is_flow = self._is_flow or self.scheduler.config.get("use_flow_sigmas")
        return bool(is_flow) and not self._counts_up

    def shift(self, factor: float) -> None:
        """Set each later step's noise level σ to fσ / (1 + (f − 1)σ), where f is `factor`."""
        sigmas, timesteps = self.scheduler.sigmas, self.scheduler.timesteps
        later = sigmas[self.index + 1 : len(self)]
        later.copy_(factor * later / (1 + (factor - 1) * later))
        timesteps[self.index + 1 :] = later * self.scheduler.config.num_train_timesteps

    def set_mu(self, mu: float, sigmas: Any = None) -> None:
        """Recompute the later steps with the dynamic shift exp(mu), from `sigmas` or even ones."""
        # Undoing the present shift would not do, since a large one rounds every level to 1.
        own, steps, later = self.scheduler, len(self), slice(self.index + 1, None)
        sigmas = np.linspace(1, 1 / steps, steps) if sigmas is None else sigmas
        fresh = own.from_config(own.config)
        fresh.set_timesteps(steps, mu=mu, **({"sigmas": sigmas} if self._is_flow else {}))
        own.sigmas[later], own.timesteps[later] = fresh.sigmas[later], fresh.timesteps[later]

    @functools.cached_property
    def _timesteps(self) -> list[float]:
        return self.scheduler.timesteps.tolist()  # once, since it makes a GPU's host wait

    @property
    def _is_flow(self) -> bool:
        return hasattr(self.scheduler, "scale_noise")

    @property
    def _counts_up(self) -> bool:
        """Return whether time runs from 0 to 1, so that a prediction points away from the noise."""
        return self._runs_backwards or "num_train_timesteps" not in self.scheduler.config

    @property
    def _runs_backwards(self) -> bool:
        return bool(self.scheduler.config.get("invert_sigmas"))
