"""Encoding a picture or a video together with its stored recipe, and decoding it again."""

import contextlib
import json
import subprocess
import tempfile
import warnings
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence, PngImagePlugin

from diffattn import files
from diffattn.images.reading import our_limits
from diffattn.recipe.formats import EXIF_KEY, PICTURE_FORMATS, PNG_KEY, sidecar
from diffattn.recipe.large_pictures import fitted
from diffattn.recipe.stored import OUTPUT

JPEG_TEXT = 65_000  # bytes that a JPEG has room for; a longer recipe lies beside it
# ffmpeg's options for the pictures, and its codec for the sound. A .webm keeps every pixel.
_CODECS = {
    ".mp4": ("-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -crf 5 -pix_fmt yuv420p", "aac"),
    ".webm": ("-c:v libvpx-vp9 -lossless 1 -pix_fmt gbrp -deadline realtime", "libopus"),
}


class Sound(NamedTuple):
    """The sound that some models make together with a video."""

    samples: np.ndarray  # (channels, time), from -1 to 1
    rate: int  # samples a second

    def save(self, path: str | Path) -> None:
        """Write the sound as a .wav file."""
        with wave.open(str(path), "wb") as file:
            file.setparams((len(self.samples), 2, self.rate, 0, "NONE", ""))
            file.writeframes((self.samples.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def write(
    frames: Sequence[Image.Image], record: dict[str, Any], path: Path, sound: Sound | None = None
) -> dict[str, Any]:
    """Write the frames in the format of the path's suffix, and return `record` as it was stored.

    It lies inside the file, or in a sidecar that also has the file's digest.
    """
    suffix = path.suffix.lower()
    if suffix == ".png":
        (info := PngImagePlugin.PngInfo()).add_text(
            PNG_KEY, fitted(json.dumps(record), path.parent)
        )
        frames[0].save(path, "PNG", pnginfo=info)
        return record
    if kind := PICTURE_FORMATS.get(suffix):
        exif, text = Image.Exif(), json.dumps(record)
        if fits := len(text) <= JPEG_TEXT or kind == "WEBP":
            exif[EXIF_KEY] = fitted(text, path.parent)
        frames[0].save(path, kind, exif=exif, quality=95, subsampling=0)
        if fits:
            return record
    elif suffix == ".gif":
        if sound:
            warnings.warn("A .gif is silent. To keep the sound, save an .mp4.", stacklevel=2)
        write_gif(frames, record["fps"], path)
    else:
        _write_video(frames, record["fps"], path, sound)
    record = record | {OUTPUT: record[OUTPUT] | {"digest": files.digest(path)}}
    sidecar(path).write_text(fitted(json.dumps(record, indent=2), path.parent) + "\n")
    return record


def read(path: Path, fps: int | None) -> list[Image.Image]:
    """Read the frames of a picture or a clip that `write` wrote. `fps` is a clip's frame rate."""
    if path.suffix in _CODECS:
        import imageio_ffmpeg

        stream = imageio_ffmpeg.read_frames(f"file:{path}")
        size = next(stream)["size"]
        return [Image.frombytes("RGB", size, each) for each in stream]
    frames = []
    with our_limits(), Image.open(path) as picture:
        for frame in ImageSequence.Iterator(picture):
            # A GIF stores a run of equal frames as one that lasts longer.
            repeats = round(frame.info.get("duration", 0) * (fps or 0) / 1000)
            frames += [frame.convert("RGB") for _ in range(max(1, repeats))]
    return frames


def write_gif(frames: Sequence[Image.Image], fps: int, path: Path) -> None:
    first, *rest = frames
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


def _write_video(frames: Sequence[Image.Image], fps: int, path: Path, sound: Sound | None) -> None:
    # Not through imageio, which ignores ffmpeg's exit status and so misses a full disk.
    import imageio_ffmpeg

    width, height = frames[0].size
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    encoding, audio = _CODECS[path.suffix.lower()]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *f"-v error -xerror {source}".split()]
    pixels = b"".join(frame.tobytes() for frame in frames)
    with contextlib.ExitStack() as undo:
        if sound:
            sound.save(track := Path(undo.enter_context(tempfile.TemporaryDirectory()), "a.wav"))
            command += ["-i", f"file:{track}", "-c:a", audio, "-b:a", "256k"]
        command += [*encoding.split(), f"file:{path}"]
        run = subprocess.run(command, input=pixels, capture_output=True)
    if run.returncode:
        reason = " ".join(run.stderr.decode(errors="replace").split())[:300]
        raise OSError(f"ffmpeg could not write the video: {reason or f'status {run.returncode}'}")
