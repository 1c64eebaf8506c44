import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.errors import ModelError, SettingError
from diffattn.extend import Bias, Call, Edit, Evaluation, Fraction, Inputs, Pass, Processor, Size
from diffattn.families.base import Family, Grid, Kind, Rotary
from diffattn.processors.scaling.entropy_scale import entropy_scale

Method = Literal["auto", "shrink", "interleave", "ntk", "dype", "interpolate", "none"]

NEARLY = 1.1  # times the side of training is left alone: the usual shapes of a model differ so much
LAYOUT_STEPS = 0.35  # the share of a run in which ComfyUI shrinks
DETAILED_SIDE = 256  # in pixels; a model of smaller pictures has no finer detail to add afterwards


@dataclass
class _State:
    """Holds what HighResolution has decided for the current forward pass."""

    is_large: bool = False
    is_shifted: bool = False
    copies: int = 1  # along each side, when interleaved
    stretches: tuple[float, float] | None = None  # of the rotary positions: rows, columns
    interpolates: bool = False
    rotations: Tensor | None = None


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

    def start(self) -> _State:
        return _State()

    def change_inputs(self, now: Evaluation) -> Pass:
        state: _State = now.state
        method, sides, trained = self._chosen(now), now.geometry.grid[1:], self._trained(now)[1:]
        ratio = math.sqrt(math.prod(sides) / math.prod(trained))
        state.is_large, state.copies, state.rotations = ratio > NEARLY, 1, None
        if not state.is_large:
            now.log.note("this is not above the training size, so there is nothing to do")
            return now.inputs
        chosen = f"{ratio:.3g} times the side of training: method={method}"
        is_rotary = method in ("ntk", "dype", "interpolate")
        if is_rotary:
            _refuse_references(now)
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
            return _shrink(now, ratio, self.resize)
        state.copies = max(2, round(ratio))
        _interleave(now, state.copies)
        return now.inputs

    def edits(self, call: Call) -> Iterator[Edit]:
        state: _State = call.state
        if not state.is_large:
            return
        if state.stretches and (rotary := call.geometry.family.rotary(call.geometry.config)):
            if state.rotations is None or len(state.rotations) != call.attention.q.shape[2]:
                state.rotations = _extra_rotations(
                    call, rotary, state.stretches, state.interpolates
                )
            yield _rotate(state.rotations)
        if state.copies > 1 and call.layer.kind == "joint":
            yield _text_bias(call, state.copies)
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
        """Set the timestep shift to `ratio` times its value at the training size."""
        schedule, tokens = now.schedule, math.prod(now.geometry.grid)
        if now.family.has_sound:
            raise ModelError(
                "HighResolution cannot shift the timesteps of a video whose sound keeps a "
                "schedule of its own. Leave `shift` out."
            )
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


def _refuse_references(now: Evaluation) -> None:
    if now.state.stretches:  # an earlier pass has been checked
        return
    tokens = now.family.tokens(now.inputs.arguments, now.geometry.config, now.request)
    if tokens.extras.references or (tokens.order and len(tokens.order.other_keys)):
        raise ModelError(
            "HighResolution cannot stretch the positions of reference pictures, which share the "
            'picture\'s axes at a size of their own. Set method="none", or leave them out.'
        )


def _shrink(now: Evaluation, ratio: float, mode: str) -> Pass:
    """Shrink a UNet's inner layers by `ratio`, from its first downsampler to its last upsampler."""
    arguments = now.inputs.arguments
    if any("residual" in name and value is not None for name, value in arguments.items()):
        raise ModelError(
            f"{now.log.processor} shrinks the UNet's inner layers, which a ControlNet or adapter "
            'feeds at their full size. Set method="none", or draw small and use SecondPass.'
        )
    resamplers = now.family.resamplers(now.denoiser)
    assert resamplers is not None
    multiple = 2 ** (len(now.denoiser.down_blocks) - 2)  # for the halvings that follow
    sides = now.geometry.latent_size[1:]
    height, width = (multiple * max(1, round(side / 2 / ratio / multiple)) for side in sides)
    outer = [math.ceil(side / 2) for side in sides]

    def down(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return _resized(forward(*args, **kwargs), [height, width], mode)

    def up(forward: Callable[..., Tensor], features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return forward(_resized(features, outer, mode), *args, **kwargs)

    for module, wrapper in zip(resamplers, (down, up), strict=True):
        now.around(module, wrapper)
    return now.inputs.with_geometry(inner=(height, width))


def _resized(features: Tensor, size: list[int], mode: str) -> Tensor:
    return F.interpolate(features.float(), size, mode=mode).to(features.dtype)


def _extra_rotations(
    call: Call, rotary: Rotary, stretches: tuple[float, float], interpolates: bool = False
) -> Tensor:
    """Return the rotations that stretch rotary positions: complex (tokens, pairs of channels).

    NTK scaling slows the slowest pair fully and the fastest not at all. Interpolation slows all.
    """
    (_, *sides), device = call.geometry.grid, call.attention.q.device
    frame = torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))
    places = torch.zeros(call.attention.q.shape[2], 2, device=device)
    # In self-attention, any tokens before the picture's are reference frames on the same grid.
    own = places[: call.picture.stop] if call.layer.kind == "self" else places[call.picture]
    own[:] = rotary.spacing * frame.repeat(len(own) // len(frame), 1)
    if rotary.is_centred:
        start = max(sides) // 2 if rotary.text_at_corner else 0
        places[call.text] = start + torch.arange(len(places[call.text]), device=device)[:, None]
        for axis, side in enumerate(sides):
            own[:, axis] -= side - side // 2
    angles = [places.new_zeros(len(places), size // 2) for size in rotary.channels]
    for axis, stretch in enumerate(stretches):
        pairs = rotary.channels[1 + axis] // 2
        rates = rotary.base ** -(torch.arange(pairs, device=device) / pairs)
        slowed = rates / stretch ** torch.linspace(int(interpolates), 1, pairs, device=device)
        angles[1 + axis] = places[:, axis, None] * (slowed - rates)
    return torch.exp(1j * torch.cat(angles, 1))


def _rotate(rotations: Tensor) -> Inputs:
    def rotate(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)

    return Inputs(lambda q, k, v: (rotate(q), rotate(k), v))


def _interleave(now: Evaluation, n: int) -> None:
    """Make the denoiser see a large picture as n × n small ones, each of every n-th latent cell.

    All have the positions of training, and attend to each other. Tokens that cover the same place
    stand side by side, so that the grid of tokens still lies over the picture.
    """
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


def _text_bias(call: Call, n: int) -> Bias:
    """Return a bias that weighs text keys n² times, to match n² times as many picture keys."""
    amount = torch.full((1, 1, 1, 1), 2 * math.log(n), device=call.attention.q.device)
    return Bias(tuple(range(call.text.start, call.text.stop)), amount)
