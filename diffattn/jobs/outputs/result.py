"""What running a recipe gives, and all the files that it is saved as."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from diffattn.core.vocabulary.report import Report
from diffattn.core.vocabulary.settings import Word
from diffattn.images.sheet import side_by_side
from diffattn.jobs import files
from diffattn.jobs.outputs import saving
from diffattn.jobs.outputs.sound import Sound
from diffattn.jobs.recipes.settings import RecipeSettings
from diffattn.processors.analysis.observer import Observer

STEPS_PER_SECOND = 5  # in the film of a map


@dataclass(frozen=True)
class Result:
    frames: list[Image.Image]  # one for a picture
    recipe: RecipeSettings  # with every default filled in
    report: Report
    place: int = 0  # among the outputs that observers saw; a workflow's count from the end
    watched: list[Image.Image] | None = None  # what they saw, if that is more than `frames`
    later: tuple["Result", ...] = ()  # a workflow's other outputs, such as a story's next scenes
    extras: dict[str, list[Image.Image]] = field(default_factory=dict)  # its by-products' frames
    sound: Sound | None = None  # of a video whose model makes that too

    def __post_init__(self) -> None:
        stack = (x.kept() if isinstance(x, Observer) else x for x in self.recipe.processors)
        object.__setattr__(self, "recipe", self.recipe.model_copy(update={"processors": (*stack,)}))

    def _own(self, observer: Observer) -> Observer:
        """Its copy of one that was in its recipe, and may have seen other runs since."""
        alike = (x for x in saving.observers_of(self.recipe) if type(x) is type(observer))
        return next((each for each in alike if vars(each) == vars(observer)), observer)

    @property
    def is_video(self) -> bool:
        return self.recipe.frames is not None

    @property
    def suffix(self) -> str:
        return ".mp4" if self.is_video else ".png"

    def place_in(self, observer: Observer) -> int | None:
        """This output's number among the observer's, if it saw it."""
        observer = self._own(observer)
        seen = range(len(observer[observer.labels[0]]) if observer.has_maps else 0)
        return seen[self.place] if -len(seen) <= self.place < len(seen) else None

    def overlay(self, observer: Observer, label: Word) -> list[Image.Image]:
        """The frames under a map. They are bare if the observer did not see this output."""
        if (place := self.place_in(observer)) is None:
            return self.frames
        overlay = self._own(observer).overlay(label, self.backdrop, place)
        return overlay if self.is_video else [overlay]

    @property
    def backdrop(self) -> Image.Image | list[Image.Image]:
        """The picture or clip that maps lie over."""
        frames = self.watched or self.frames
        return frames if self.is_video else frames[0]

    def strip(self, observer: Observer | None = None, label: Word = "") -> list[Image.Image]:
        """The frames of all outputs side by side, under a map if one is named."""
        return side_by_side(
            [each.overlay(observer, label) if observer else each.frames for each in self.outputs]
        )

    @property
    def outputs(self) -> list["Result"]:
        return [self, *self.later]

    def save(self, path: str | Path | None = None) -> list[Path]:
        """Write the output with its recipe, by default to a new file named after the prompt."""
        if path is not None:
            saving.check_destination(path := Path(path), self.is_video)
        return save(self, path)


def save(result: Result, path: Path | None = None, replace: bool = True) -> list[Path]:
    """Write the output, and beside it all that comes with it. Returns the files, output first."""
    recipe = result.recipe
    path = path or saving.unused_path(
        f"{saving.slug(recipe.prompt or '')}-{recipe.seed}", result.suffix
    )
    written = [*_save_maps(result, path, replace)]
    taken = {file.stem.rpartition(".")[2] for file, *_ in saving.overlay_paths(recipe, path)}
    for number, later in enumerate(result.later, 2):
        written += save(later, saving.beside(path, str(number), taken), replace)
    for name, frames in result.extras.items():
        written.append(saving.beside(path, name, taken))
        saving.write(frames, recipe, written[-1], replace)
    # The output comes last, so that where it exists everything beside it does.
    saving.write(result.frames, recipe, path, replace, result.sound)
    return [path, *written]


def _save_maps(result: Result, output: Path, replace: bool) -> Iterator[Path]:
    """Each map as an overlay and, where it was kept for each step, as a film; and all as arrays."""
    for file, observer, label in saving.overlay_paths(result.recipe, output):
        if (place := result.place_in(observer)) is None:
            continue
        saving.write(result.overlay(observer, label), result.recipe, file, replace)
        yield file
        if "step" in observer.per:
            steps = observer.over_steps(label, result.backdrop, place)
            with files.atomically(film := file.with_suffix(".steps.gif"), replace) as partial:
                saving.write_gif(steps, STEPS_PER_SECOND, partial)
            yield film
    taken: set[str] = set()
    for observer in saving.observers_of(result.recipe):
        file = saving.beside(output, type(observer).__name__, taken, ".safetensors")
        if (place := result.place_in(observer)) is not None:
            with files.atomically(file, replace) as partial:
                observer.save(partial, place)
            yield file
