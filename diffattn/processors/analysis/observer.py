"""Processors that record maps over the picture's tokens, and leave the output as it is."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from PIL import Image
from pydantic import AfterValidator, Field, PrivateAttr
from safetensors.torch import save
from torch import Tensor

from diffattn.errors import SettingError, suggest
from diffattn.extend import OneOrMore, SelectiveProcessor, Word
from diffattn.families.base import Kind
from diffattn.images import heat
from diffattn.processors.analysis.recording import AXES, Axis, Recording, Tick

FILE_VERSION = 1
BARE_SIDE = 256  # pixels, at the least, of the longer side of a map that is drawn over nothing


def _in_order(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis for axis in AXES if axis in axes)


class Observer(SelectiveProcessor):
    """Records maps. A subclass names them in `labels`, and adds them to `call.state`."""

    per: Annotated[tuple[Axis, ...], OneOrMore, AfterValidator(_in_order)] = ()
    """Also keep a map for each step, layer or head. Memory grows with their product."""
    branch: Literal["positive", "negative"] = "positive"
    """The guidance branch: positive or negative."""

    _recordings: list[Recording] = PrivateAttr(default_factory=list)
    _is_collecting: bool = PrivateAttr(default=False)
    _is_kept: bool = PrivateAttr(default=False)

    @property
    def labels(self) -> tuple[str, ...]:
        """Return the name of each map that this observer records."""
        raise NotImplementedError

    def start(self) -> Any:
        recording = Recording(self.branch, _in_order(self.per))
        self._recordings = [*self._recordings, recording] if self._is_collecting else [recording]
        return recording

    def kept(self) -> Self:
        """Return a copy that keeps the current maps, even after this observer records new ones."""
        copy = self.model_copy()
        copy._recordings, copy._is_collecting, copy._is_kept = [*self._recordings], False, True
        return copy

    def for_recording(self) -> Self:
        """Return the observer to record into: this one, or an empty copy if it came from `kept`.

        The copy prevents a new generation from overwriting an earlier result's maps.
        """
        if not self._is_kept:
            return self
        copy = self.model_copy()
        copy._recordings, copy._is_kept = [], False
        return copy

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Within this context, keep the maps of every generation, as outputs of a single call.

        The generations must be of one size. A word that a prompt lacks raises no error here, so the
        caller must check that some prompt has it.
        """
        self._recordings, self._is_collecting = [], True
        try:
            yield
        finally:
            self._is_collecting = False

    @property
    def has_maps(self) -> bool:
        return any(self._recordings)

    @property
    def axes(self) -> dict[Axis, list[Tick]]:
        """Return a dict from "step", "layer" or "head" to the values that have their own maps."""
        return self._filled()[0].ticks()

    def __getitem__(self, label: Word) -> Tensor:
        """Return the latest map, on the finest token grid: (outputs, [frames,] height, width)."""
        index = self._index(label)
        return self._shaped(torch.cat([each.mean()[:, index] for each in self._filled()]))

    def split(self, label: Word) -> Tensor:
        """Return the map for each recorded step, layer or head.

        The shape is (outputs, [steps,] [layers,] [heads,] [frames,] height, width). It is NaN where
        nothing ran, as for a head that only some layers have.
        """
        return self._shaped(self._split(label, self.axes))

    def overlay(
        self, label: Word, picture: Any = None, output: int = 0, opacity: float = 0.6, **at: Tick
    ) -> Any:
        """Draw a map in colour over one output, and return a PIL image, or for video a list.

        `picture` is that output as the pipeline returned it, in PIL images or NumPy arrays; without
        one the map is drawn alone. `step=`, `layer=` and `head=` choose among what `per` kept.
        """
        maps = self._at(label, at) if at else self[label]
        values = _of_output(maps, output).view(-1, *maps.shape[-2:])
        frames = self._frames(picture, values)
        shown = heat.over_time(heat.stretched(values), len(frames))
        blends = heat.blended(shown, frames, 1.0 if picture is None else opacity)
        return blends if self._filled()[0].is_video else blends[0]

    def over_steps(
        self, label: Word, picture: Any = None, output: int = 0, opacity: float = 0.6
    ) -> list[Image.Image]:
        """Return an overlay of the map for each step. Of a video, each shows the middle frame.

        All steps share one scale of colours.
        """
        steps = [_of_output(self._at(label, {"step": n}), output) for n in self._ticks("step")]
        frames = self._frames(picture, steps[0])
        middle = len(frames) // 2
        shown = torch.stack([heat.over_time(each, len(frames))[middle] for each in steps])
        return heat.blended(
            heat.stretched(shown),
            [frames[middle]] * len(steps),
            1.0 if picture is None else opacity,
        )

    def save(self, path: str | Path, output: int | None = None) -> None:
        """Write the maps of all outputs, or of one, as safetensors: mean/LABEL and split/LABEL."""
        arrays = {f"mean/{label}": self[label] for label in self.labels}
        if self.per:
            arrays |= {f"split/{label}": self.split(label) for label in self.labels}
        if output is not None:
            arrays = {name: _of_output(each, output)[None] for name, each in arrays.items()}
        header = {"version": FILE_VERSION, "method": type(self).__name__, "axes": self.axes}
        tensors = {name: each.contiguous() for name, each in arrays.items()}
        try:  # only their owner can read the files of `save_file`
            Path(path).expanduser().write_bytes(save(tensors, {"diffattn": json.dumps(header)}))
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}") from None

    def _names(self) -> list[tuple[str, ...]]:
        """Return, for each map, the names by which it can be looked up."""
        return [(label,) for label in self.labels]

    def _index(self, label: Word) -> int:
        for index, names in enumerate(self._names()):
            if str(label).lower() in map(str.lower, names):
                return index
        choices = suggest(str(label), [names[0].lower() for names in self._names()])
        raise SettingError(f"{type(self).__name__} did not record {label!r}. {choices}")

    def _filled(self) -> list[Recording]:
        if not self.has_maps:
            raise SettingError(
                f"There are no maps yet. Attach this {type(self).__name__} to a pipeline, and call "
                "that."
            )
        return [each for each in self._recordings if each]

    def _shaped(self, maps: Tensor) -> Tensor:
        return maps if self._filled()[0].is_video else maps.squeeze(-3)

    def _ticks(self, axis: str) -> list[Tick]:
        for kept, ticks in self.axes.items():
            if kept == axis:
                return ticks
        advice = f"Give it per={axis!r}." if axis in AXES else suggest(axis, AXES)
        raise SettingError(f"{type(self).__name__} kept no map for each {axis}. {advice}")

    def _split(self, label: Word, ticks: dict[Axis, list[Tick]]) -> Tensor:
        if not self.per:
            raise SettingError(
                f"{type(self).__name__} kept only the mean. Give it `per=`, out of step, layer and "
                "head."
            )
        return torch.cat([each.split(self._index(label), ticks) for each in self._filled()])

    def _at(self, label: Word, at: dict[str, Tick]) -> Tensor:
        """Return the map of `label` at, say, {"step": 3}, averaged over the axes that `at` omits.

        The shape is (outputs, frames, height, width).
        """
        for axis, tick in at.items():
            if tick not in (ticks := self._ticks(axis)):
                choices = suggest(str(tick), map(str, ticks))
                raise SettingError(f"There is no map of {axis} {tick!r}. {choices}")
        chosen = {axis: [at[axis]] if axis in at else each for axis, each in self.axes.items()}
        maps = self._split(label, chosen).flatten(1, -4).nanmean(1)
        if maps.isnan().any():
            raise SettingError(f"There is no map of {at}: nothing ran there. See `split`.")
        return maps

    def _frames(self, picture: Any, values: Tensor) -> Sequence[Any]:
        if picture is not None:
            return picture if self._filled()[0].is_video else [picture]
        frames, height, width = values.shape
        zoom = -(-BARE_SIDE // max(height, width))
        return [Image.new("RGB", (zoom * width, zoom * height))] * frames


class WordObserver(Observer):
    """Records one map for each of several words."""

    words: Annotated[tuple[Word, ...], Field(min_length=1), OneOrMore]
    """The words or phrases to record."""

    needs_grid: ClassVar[bool] = True

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(str, self.words))

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return () if self._is_collecting else self.words

    def _names(self) -> list[tuple[str, ...]]:
        return list(zip(map(str, self.words), self.labels, strict=True))


def _of_output(maps: Tensor, output: int) -> Tensor:
    if not -len(maps) <= output < len(maps):
        raise SettingError(f"There is no output {output}. The latest generation had {len(maps)}.")
    return maps[output]
