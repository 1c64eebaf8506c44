import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator
from torch import Tensor

from diffattn.errors import ModelError, SettingError
from diffattn.extend import Bias, Call, Edit, Evaluation, Fraction, OneOrMore, Pass, Processor, Size
from diffattn.families.base import Family, Grid, Kind
from diffattn.processors.scaling.entropy_scale import entropy_scale
from diffattn.processors.scaling.rotary import STRETCHES, Stretch, extra_rotations, rotate

Method = Literal["shrink", "shrink-skip", Stretch, "interleave", "none"]
_NoneByName = BeforeValidator(lambda name: name or "none")  # a command line reads "none" as None

NEARLY = 1.1  # times the side of training is left alone: the usual shapes of a model differ so much
LAYOUT_SHARE = 0.35  # of the timesteps, in which ComfyUI shrinks


@dataclass
class _State:
    """Holds what HighResolution has decided for the current forward pass."""

    method: Method | None = None  # None unless the picture is above the training size
    trained: Grid = (1, 1, 1)
    sigma: float = 1.0  # the noise level, where positions are stretched
    copies: int = 1  # along each side, when interleaved
    rotations: Tensor | None = None


class HighResolution(Processor):
    """Draw above the training size, without the repeated objects that this usually brings.

    A UNet's inner layers are shrunk to their training size, as in ComfyUI's version of Kohya's deep
    shrink. Rotary positions are stretched as in DyPE (Issachar et al., 2025, arXiv 2510.20766).
    Other models only have their logits scaled, as by EntropyScale.
    """

    joins_side_passes = True

    method: Annotated[Literal["auto", Method], _NoneByName] = "auto"
    """shrink or shrink-skip for UNets; dype, dype-ntk, ntk or interpolate for rotary positions;
    interleave; or none, which only scales the logits."""
    prefer: Annotated[tuple[Method, ...], OneOrMore] = ("shrink", "dype")
    """The methods of which auto takes the first that fits the model. If none fits, it is none."""
    until: Fraction | None = None
    """The share of the whole schedule to shrink or interleave in. By default 0.35."""
    resize: Literal["nearest", "bicubic"] = "bicubic"
    """How to shrink. nearest leaves the features as noisy as in training."""
    shift: bool | Literal["rotary"] | None = None
    """true multiplies a flow's timestep shift by the ratio of the sides, and rotary does so only
    with stretched positions. false leaves the pipeline's shift. By default it is as in DyPE."""
    entropy: bool | None = None
    """Scale the logits as EntropyScale does. By default only where the method is none."""
    trained_size: Size | None = None
    """Width and height of the training pictures, in pixels. By default the model's own."""
    closest_size: bool = True
    """Turn the training size like the picture, and take the closest where a model has a range."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        return "needs a model of pictures or video" if family.is_audio else None

    def start(self) -> _State:
        return _State()

    def change_inputs(self, now: Evaluation) -> Pass:
        state: _State = now.state
        method, is_first = self._chosen(now), state.method is None
        if not (trained := now.geometry.trained_grid(self.trained_size, None, self.closest_size)):
            raise SettingError(
                "The size that this model was trained at is unknown. Give HighResolution "
                "trained_size=(width, height).",
                field="HighResolution.trained_size",
            )
        ratio = math.sqrt(math.prod(now.geometry.grid[1:]) / math.prod(trained[1:]))
        state.method, state.trained = method if ratio > NEARLY else None, trained
        state.copies, state.rotations = 1, None
        if not state.method:
            now.log.note("this is not above the training size, so there is nothing to do")
            return now.inputs
        now.log.note(f"{ratio:.3g} times the side of training: method={method}")
        if method in STRETCHES:
            if is_first:
                _refuse_references(now)
            state.sigma = now.schedule.level(now.inputs.index).sigma
        if is_first and (self.shift is True or (method in STRETCHES and self.shift is not False)):
            self._shift(now, ratio)
        if method in STRETCHES or method == "none":
            return now.inputs

        until, index = LAYOUT_SHARE if self.until is None else self.until, now.inputs.index
        done = now.schedule.progress(index) if method == "shrink" else index / len(now.schedule)
        if done >= until and until < 1:
            if is_first:
                now.log.note(f"the first step lies after until={until:g}, so {method} never acts")
            return now.inputs
        if method != "interleave":
            return _shrink(now, ratio, self.resize, after_skip=method == "shrink")
        state.copies = max(2, round(ratio))
        _interleave(now, state.copies)
        return now.inputs

    def edits(self, call: Call) -> Iterator[Edit]:
        state: _State = call.state
        if state.method and state.method in STRETCHES:
            if state.rotations is None or len(state.rotations) != call.attention.q.shape[2]:
                state.rotations = extra_rotations(call, state.method, state.trained, state.sigma)
            yield rotate(state.rotations)
        if state.copies > 1 and call.layer.kind == "joint":
            yield _text_bias(call, state.copies)
        if state.method and (state.method == "none" if self.entropy is None else self.entropy):
            grid = call.geometry.trained_grid(self.trained_size, None, self.closest_size)
            if math.prod(call.geometry.grid) > (trained := math.prod(grid or ()) * state.copies**2):
                yield entropy_scale(call, trained, "sqrt")

    def _chosen(self, now: Evaluation) -> Method:
        needs: dict[Method, Any] = {
            **dict.fromkeys(("shrink", "shrink-skip"), now.family.inner_ends(now.denoiser, True)),
            **dict.fromkeys(STRETCHES, now.family.rotary(now.geometry.config)),
            "interleave": now.family.patch_ends,
            "none": True,
        }
        if self.method == "auto":
            return next((method for method in self.prefer if needs[method]), "none")
        if not needs[self.method]:
            raise ModelError(
                f"HighResolution cannot use {self.method} on this model. Set `method` to "
                f"{' or '.join(x for x in needs if needs[x])}, or leave it out.",
                field="HighResolution.method",
            )
        return self.method

    def _shift(self, now: Evaluation, ratio: float) -> None:
        """Set the timestep shift to its value at the training size, times `ratio` if asked for."""
        schedule, config = now.schedule, now.schedule.scheduler.config
        if now.family.has_sound:
            raise ModelError(
                "HighResolution cannot shift the timesteps of a video whose sound keeps a "
                "schedule of its own. Leave `shift` out."
            )
        if self.shift is True and not schedule.can_shift:
            raise ModelError("HighResolution can shift a flow's timesteps only. Leave `shift` out.")
        tokens, trained = math.prod(now.geometry.grid), math.prod(now.state.trained)
        if schedule.index > now.step or not schedule.can_shift:
            # A picture that is denoised anew has been noised for the schedule as it is.
            now.log.note("the timesteps stay as the pipeline set them")
        elif self.shift:
            present, usual = (
                now.family.time_shift(config, n) for n in (tokens, round(tokens / ratio**2))
            )
            schedule.shift(factor := ratio * usual / present)
            now.log.note(f"timesteps shifted by {factor:.3g}")
        elif (mu := now.family.held_mu(config, trained, len(schedule))) is not None:
            schedule.set_mu(mu, now.request.arguments.get("sigmas"))
            now.log.note(f"the timestep shift is held at {math.exp(mu):.3g}")


def _refuse_references(now: Evaluation) -> None:
    tokens = now.family.tokens(now.inputs.arguments, now.geometry.config, now.request)
    if tokens.extras.references or (tokens.order and len(tokens.order.other_keys)):
        raise ModelError(
            "HighResolution cannot stretch the positions of reference pictures, which share the "
            'picture\'s axes at a size of their own. Set method="none", or leave them out.'
        )


def _shrink(now: Evaluation, ratio: float, mode: str, after_skip: bool) -> Pass:
    """Shrink a UNet's inner layers by `ratio`. `after_skip` spares their first skip connection."""
    arguments = now.inputs.arguments
    if any("residual" in name and value is not None for name, value in arguments.items()):
        raise ModelError(
            f"{now.log.processor} shrinks the UNet's inner layers, which a ControlNet or adapter "
            'feeds at their full size. Set method="none", or draw small and use SecondPass.'
        )
    multiple = 2 ** (len(now.denoiser.down_blocks) - 2)  # for the halvings that follow
    sides = now.geometry.latent_size[1:]
    height, width = (multiple * max(1, round(side / 2 / ratio / multiple)) for side in sides)
    sizes = [height, width], [math.ceil(side / 2) for side in sides]
    for module, size in zip(now.family.inner_ends(now.denoiser, after_skip), sizes, strict=True):
        now.around(module, functools.partial(_resized, size, mode))
    return now.inputs.with_geometry(inner=(height, width))


def _resized(size: list[int], mode: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Run a module, and resize its output, or the first of several."""
    out = forward(*args, **kwargs)
    features = out[0] if isinstance(out, tuple) else out
    features = F.interpolate(features.float(), size, mode=mode).to(features.dtype)
    return (features, *out[1:]) if isinstance(out, tuple) else features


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
