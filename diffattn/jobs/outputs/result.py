"""The result of running a recipe, and writing its pictures, maps and by-products."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from diffattn.extend import Report, Word
from diffattn.images.sheet import side_by_side
from diffattn.jobs.outputs import encoding, naming, saving
from diffattn.jobs.outputs.encoding import Sound
from diffattn.processors.analysis.observer import Observer
from diffattn.recipe import stored
from diffattn.recipe.model import Recipe

STEPS_PER_SECOND = 5  # in the film of a map


@dataclass(frozen=True)
class Result:
    """The frames that a recipe made, with its report and any further outputs."""

    frames: list[Image.Image]  # one for a picture
    recipe: Recipe  # with every default filled in
    report: Report
    # Among the outputs that observers saw, if they saw this one. A workflow's count from the end.
    place: int | None = 0
    watched: list[Image.Image] | None = None  # what they saw, if that is more than `frames`
    later: tuple["Result", ...] = ()  # a workflow's other outputs, such as a story's next scenes
    extras: dict[str, list[Image.Image]] = field(default_factory=dict)  # its by-products' frames
    sound: Sound | None = None  # of a video whose model makes that too
    inputs: dict[str, str] = field(default_factory=dict)  # the digest of each file read, by path

    def __post_init__(self) -> None:
        stack = (x.kept() if isinstance(x, Observer) else x for x in self.recipe.processors)
        object.__setattr__(self, "recipe", self.recipe.model_copy(update={"processors": (*stack,)}))

    def _own(self, observer: Observer) -> Observer:
        """Return this result's observer with the same class and settings, or else `observer`.

        The result's copy is preferred, since a later run may have overwritten the original's maps.
        """
        alike = (x for x in self.observers if type(x) is type(observer))
        return next((each for each in alike if vars(each) == vars(observer)), observer)

    @property
    def is_video(self) -> bool:
        return self.recipe.frames is not None

    @property
    def suffix(self) -> str:
        return ".mp4" if self.is_video else ".png"

    def place_in(self, observer: Observer) -> int | None:
        """Return the index of this output in the observer's maps, or None if it has none there."""
        if self.place is None:
            return None
        observer = self._own(observer)
        seen = range(len(observer[observer.labels[0]]) if observer.has_maps else 0)
        return seen[self.place] if -len(seen) <= self.place < len(seen) else None

    def overlay(self, observer: Observer, label: Word) -> list[Image.Image]:
        """Return the frames with a word's map drawn over them, if the observer recorded one."""
        if (place := self.place_in(observer)) is None:
            return self.frames
        overlay = self._own(observer).overlay(label, self.backdrop, place)
        return overlay if self.is_video else [overlay]

    @property
    def backdrop(self) -> Image.Image | list[Image.Image]:
        """Return the picture or the clip over which maps are drawn."""
        frames = self.watched or self.frames
        return frames if self.is_video else frames[0]

    def strip(self, observer: Observer | None = None, label: Word = "") -> list[Image.Image]:
        """Return frames that show this output and its later scenes side by side.

        With an `observer`, its attention map of the word `label` is drawn over each of them.
        """
        return side_by_side(
            [each.overlay(observer, label) if observer else each.frames for each in self.outputs]
        )

    @property
    def outputs(self) -> list["Result"]:
        return [self, *self.later]

    @property
    def observers(self) -> list[Observer]:
        return [each for each in self.recipe.processors if isinstance(each, Observer)]

    def showing(self, frames: list[Image.Image]) -> "Result":
        """Return a Result of `frames` that keeps only this one's recipe, report and inputs."""
        return Result(frames, self.recipe, self.report, place=None, inputs=self.inputs)

    def save(self, path: str | Path | None = None) -> list[Path]:
        """Write the output with its recipe, by default to a new file named after the prompt.

        Returns the files: the picture or the clip first, and then maps and whatever else it has.
        """
        return saving.save(self, None if path is None else Path(path))

    def write_main(self, path: Path, about: Mapping[str, Any]) -> dict[str, Any]:
        """Write the picture or clip to `path` with its recipe as metadata, and return the metadata.

        `about` holds further facts about the output, which are stored with the recipe.
        """
        record = self._shareable | {stored.OUTPUT: {**self._shareable[stored.OUTPUT], **about}}
        return encoding.write(self.frames, record, path, self.sound)

    def write_companions(self, main: Path) -> dict[str, Any]:
        """Write the attention maps, later scenes and extra pictures beside the file `main`.

        Returns {"maps": {label: ending}, "later": [ending]}. An ending is what follows the stem of
        `main` in a file's name, such as ".2.png".
        """

        def path_for(name: str, taken: set[str], suffix: str = main.suffix) -> Path:
            return main.with_name(f"{main.stem}.{naming.take(name, taken)}{suffix}")

        maps, later, pictures, arrays = {}, [], set[str](), set[str]()
        for observer in self.observers:
            paths = {label: path_for(label, pictures) for label in observer.labels}
            array_path = path_for(type(observer).__name__, arrays, ".safetensors")
            if (place := self.place_in(observer)) is None:
                continue
            observer.save(array_path, place)
            for label, path in paths.items():
                encoding.write(self.overlay(observer, label), self._shareable, path)
                maps[label] = path.name.removeprefix(main.stem)
                if "step" in observer.per:
                    steps = observer.over_steps(label, self.backdrop, place)
                    encoding.write_gif(steps, STEPS_PER_SECOND, path.with_suffix(".steps.gif"))
        for number, scene in enumerate(self.later, 2):
            scene.write_companions(path := path_for(str(number), pictures))
            scene.write_main(path, {})
            later.append(path.name.removeprefix(main.stem))
        for name, frames in self.extras.items():
            suffix = ".png" if frames[0].mode == "RGBA" else main.suffix  # a JPEG has no alpha
            encoding.write(frames, self._shareable, path_for(name, pictures, suffix))
        return {"maps": maps, "later": later}

    @functools.cached_property
    def _shareable(self) -> dict[str, Any]:
        return stored.shareable(self.recipe.model_dump(mode="json"), self.inputs)
