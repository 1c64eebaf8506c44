"""Saving pictures and videos, each with its recipe."""

import contextlib
import itertools
import json
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, PngImagePlugin

from diffattn.errors import SettingError
from diffattn.jobs import files
from diffattn.jobs.outputs.sound import Sound
from diffattn.jobs.recipes.beside import fitted
from diffattn.jobs.recipes.formats import (
    EXIF_KEY,
    PICTURE_FORMATS,
    PICTURE_SUFFIXES,
    PNG_KEY,
    VIDEO_SUFFIXES,
    as_text,
    sidecar,
)
from diffattn.jobs.recipes.settings import RecipeSettings

if TYPE_CHECKING:
    from diffattn.processors.analysis.observer import Observer

JPEG_TEXT = 65_000  # bytes that a JPEG has room for; a longer recipe lies beside it
_WORDS = re.compile(r"\w+")


def check_destination(path: Path, is_video: bool | None = None) -> None:
    """Refuse a path that cannot be written, before any work goes into what it would hold."""
    kinds: dict[bool, tuple[str, ...]] = {True: VIDEO_SUFFIXES, False: PICTURE_SUFFIXES}
    suffixes = kinds[False] + kinds[True] if is_video is None else kinds[is_video]
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SettingError(
            f"Cannot save this output as {path}. Name a file that ends in {' or '.join(suffixes)}."
        )
    files.check_writable(path)


def unused_path(stem: str, suffix: str, folder: Path = Path()) -> Path:
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := folder / f"{name}{suffix}").exists())


def slug(text: str) -> str:
    # File systems limit a name's bytes, not its characters.
    start = "-".join(_WORDS.findall(text[:200].lower())).encode()[:48]
    return start.decode(errors="ignore").strip("-") or "untitled"


def beside(output: Path, name: str, taken: set[str], suffix: str | None = None) -> Path:
    """OUTPUT.NAME.png, numbered if that name is taken."""
    names = (slug(name) + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    taken.add(free := next(each for each in names if each not in taken))
    return output.with_name(f"{output.stem}.{free}{suffix or output.suffix}")


def observers_of(recipe: RecipeSettings) -> "list[Observer]":
    from diffattn.processors.analysis.observer import Observer

    return [each for each in recipe.processors if isinstance(each, Observer)]


def overlay_paths(recipe: RecipeSettings, output: Path) -> Iterator[tuple[Path, "Observer", str]]:
    """Where the overlay of each map that the recipe records lies."""
    taken: set[str] = set()
    for observer in observers_of(recipe):
        for label in observer.labels:
            yield beside(output, label, taken), observer, label


def write(
    frames: Sequence[Image.Image],
    recipe: RecipeSettings,
    path: Path,
    replace: bool = True,
    sound: Sound | None = None,
) -> None:
    suffix = path.suffix.lower()
    if suffix in PICTURE_FORMATS:
        _write_picture(frames[0], recipe, path, replace)
        return
    _write_sidecar(recipe, path, replace)
    with files.atomically(path, replace) as partial:
        assert recipe.fps
        if suffix != ".gif":
            _write_mp4(frames, recipe.fps, partial, sound)
            return
        if sound:
            warnings.warn(f"{path.name} is silent. To keep the sound, save an .mp4.", stacklevel=2)
        write_gif(frames, recipe.fps, partial)


def _write_sidecar(recipe: RecipeSettings, output: Path, replace: bool) -> None:
    files.write_text(sidecar(output), fitted(as_text(recipe, ".json"), output), replace)


def _write_picture(picture: Image.Image, recipe: RecipeSettings, path: Path, replace: bool) -> None:
    kind, text, exif = PICTURE_FORMATS[path.suffix.lower()], PngImagePlugin.PngInfo(), Image.Exif()
    if kind == "PNG":
        text.add_text(PNG_KEY, fitted(recipe.model_dump_json(), path))
    elif len(escaped := json.dumps(recipe.model_dump(mode="json"))) <= JPEG_TEXT or kind == "WEBP":
        exif[EXIF_KEY] = fitted(escaped, path)
    else:
        _write_sidecar(recipe, path, replace)
    options = (
        {"pnginfo": text} if kind == "PNG" else {"exif": exif, "quality": 95, "subsampling": 0}
    )
    with files.atomically(path, replace) as partial:
        picture.save(partial, kind, **options)


def write_gif(frames: Sequence[Image.Image], fps: int, path: Path) -> None:
    first, *rest = frames
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


def _write_mp4(frames: Sequence[Image.Image], fps: int, path: Path, sound: Sound | None) -> None:
    # Not through imageio, which ignores ffmpeg's exit status and so misses a full disk.
    import imageio_ffmpeg

    width, height = frames[0].size
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    encoding = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -crf 5 -pix_fmt yuv420p -f mp4"
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *f"-v error -xerror {source}".split()]
    pixels = b"".join(frame.tobytes() for frame in frames)
    with contextlib.ExitStack() as undo:
        if sound:
            sound.save(track := Path(undo.enter_context(tempfile.TemporaryDirectory()), "a.wav"))
            command += ["-i", f"file:{track}", "-c:a", "aac", "-b:a", "256k"]
        command += [*encoding.split(), f"file:{path}"]
        run = subprocess.run(command, input=pixels, capture_output=True)
    if run.returncode:
        reason = " ".join(run.stderr.decode(errors="replace").split())[:300]
        raise OSError(f"ffmpeg could not write the video: {reason or f'status {run.returncode}'}")
