import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from diffattn.errors import ModelError, SettingError
from diffattn.extend import Call, Edit, Evaluation, Fraction, Pass, Processor, Size
from diffattn.families.base import Family, Grid, Kind
from diffattn.processors.scaling.entropy_scale import entropy_scale
from diffattn.processors.scaling.interleave import interleave, text_restored
from diffattn.processors.scaling.rotary import further_turns, turned
from diffattn.processors.scaling.shrink import shrunk

Method = Literal["auto", "shrink", "interleave", "ntk", "dype", "interpolate", "none"]

NEARLY = 1.1  # times the side of training is left alone: the usual shapes of a model differ so much
LAYOUT_STEPS = 0.35  # the share of a run in which ComfyUI shrinks
DETAILED_SIDE = 256  # in pixels; a model of smaller pictures has no finer detail to add afterwards


@dataclass
class _Now:
    """What holds in this evaluation."""

    is_large: bool = False
    is_shifted: bool = False
    copies: int = 1  # along each side, when interleaved
    stretches: tuple[float, float] | None = None  # of the rotary positions: rows, columns
    interpolates: bool = False
    turns: Tensor | None = None


class HighResolution(Processor):
    """Draw above the training size, without the repeated objects that this usually brings.

    A UNet's inner layers are shrunk to their training size (Kohya's deep shrink). Rotary positions
    are stretched, by NTK scaling or as in DyPE (Issachar et al., 2025, arXiv 2510.20766), with the
    timestep shift of Esser et al. (2024, arXiv 2403.03206). Other transformers see the picture as
    several interleaved ones. Wherever more tokens remain than in training, entropy is scaled.
    """

    joins_side_passes = True

    method: Method = "auto"
    """shrink for UNets; ntk, dype or interpolate for rotary positions; interleave; or none."""
    until: Fraction | None = None
    """The share of the whole schedule to shrink or interleave in: 0.35, or 1 for tiny models."""
    resize: Literal["nearest", "bicubic"] = "nearest"
    """How to shrink. nearest leaves the features as noisy as in training; bicubic is Kohya's."""
    shift: bool | None = None
    """Spend more steps at high noise, on flow models. By default with rotary positions."""
    entropy: bool = True
    """Scale the logits as EntropyScale does."""
    trained_size: Size | None = None
    """Width and height of the training pictures, in pixels. By default the model's own."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        return "needs a model of pictures or video" if family.is_audio else None

    def start(self) -> _Now:
        return _Now()

    def change_inputs(self, now: Evaluation) -> Pass:
        state: _Now = now.state
        method, sides, trained = self._chosen(now), now.geometry.grid[1:], self._trained(now)[1:]
        ratio = math.sqrt(math.prod(sides) / math.prod(trained))
        state.is_large, state.copies, state.turns = ratio > NEARLY, 1, None
        if not state.is_large:
            now.log.note("this is not above the training size, so there is nothing to do")
            return now.inputs
        chosen = f"{ratio:.3g} times the side of training: method={method}"
        is_rotary = method in ("ntk", "dype", "interpolate")
        if is_rotary if self.shift is None else self.shift:
            self._shift(now, ratio)
        if is_rotary:
            fading = now.schedule.level(now.inputs.index).sigma ** 2
            power = {"ntk": 1, "dype": 2 * fading, "interpolate": fading}[method]
            rows, columns = (max(1, a / b) ** power for a, b in zip(sides, trained, strict=True))
            state.stretches, state.interpolates = (rows, columns), method == "interpolate"
        if is_rotary or method == "none":
            now.log.note(chosen)
            return now.inputs
        until = self._until(now)
        now.log.note(f"{chosen}, until={until:g}")
        if now.inputs.index >= until * len(now.schedule):
            return now.inputs
        if method == "shrink":
            return shrunk(now, ratio, self.resize)
        state.copies = max(2, round(ratio))
        interleave(now, state.copies)
        return now.inputs

    def edits(self, call: Call) -> Iterator[Edit]:
        state: _Now = call.state
        if not state.is_large:
            return
        if state.stretches and (rotary := call.geometry.family.rotary(call.geometry.config)):
            if call.references.stop > call.references.start:
                raise ModelError(
                    "HighResolution cannot stretch the positions of reference pictures. Set "
                    'method="none", or leave the references out.'
                )
            if state.turns is None or len(state.turns) != call.attention.q.shape[2]:
                state.turns = further_turns(call, rotary, state.stretches, state.interpolates)
            yield turned(state.turns)
        if state.copies > 1 and call.layer.kind == "joint":
            yield text_restored(call, state.copies)
        trained = math.prod(call.geometry.trained_grid(self.trained_size) or ()) * state.copies**2
        if self.entropy and math.prod(call.geometry.grid) > trained:
            yield entropy_scale(call, trained, "sqrt")

    def _chosen(self, now: Evaluation) -> Method:
        rotary = now.family.rotary(now.geometry.config)
        needs = {
            "shrink": now.family.resamplers(now.denoiser),
            "dype": rotary,
            "ntk": rotary,
            "interpolate": rotary,
            "interleave": now.family.patch_ends,
            "none": True,
        }
        fitting: list = [method for method, is_met in needs.items() if is_met]
        if self.method not in ("auto", *fitting):
            raise ModelError(
                f"HighResolution cannot use {self.method} on this model. Set `method` to "
                f"{' or '.join(fitting)}, or leave it out."
            )
        if self.method != "auto":
            return self.method
        # On a small grid only the fastest channels turn at all, and NTK leaves those alone.
        return "interpolate" if fitting[0] == "dype" and self._is_tiny(now) else fitting[0]

    def _trained(self, now: Evaluation) -> Grid:
        if grid := now.geometry.trained_grid(self.trained_size):
            return grid
        raise SettingError(
            "The size that this model was trained at is unknown. Give HighResolution "
            "trained_size=(width, height)."
        )

    def _is_tiny(self, now: Evaluation) -> bool:
        token = now.family.patch(now.geometry.config)[1] * now.geometry.vae_stride[1]
        return token * max(self._trained(now)[1:]) < DETAILED_SIDE

    def _until(self, now: Evaluation) -> float:
        usual = 1 if self._is_tiny(now) else LAYOUT_STEPS
        return usual if self.until is None else self.until

    def _shift(self, now: Evaluation, ratio: float) -> None:
        """To `ratio` times the shift at the training size, whatever the pipeline has chosen."""
        schedule, tokens = now.schedule, math.prod(now.geometry.grid)
        if self.shift and not schedule.can_shift:
            raise ModelError("HighResolution can shift a flow's timesteps only. Leave `shift` out.")
        # A picture that is denoised anew has been noised for the schedule as it is.
        if now.state.is_shifted or schedule.index > now.step or not schedule.can_shift:
            return
        present, trained = (
            now.family.time_shift(schedule.scheduler.config, count)
            for count in (tokens, round(tokens / ratio**2))
        )
        schedule.shift(factor := ratio * trained / present)
        now.log.note(f"timesteps shifted by {factor:.3g}")
        now.state.is_shifted = True
