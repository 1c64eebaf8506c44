"""Reading a folder's outputs, two at a time, and measuring each against its baseline."""

import contextlib
import math
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from diffattn.errors import SettingError
from diffattn.jobs.evaluate.metrics import Score, similarity
from diffattn.jobs.evaluate.variants import Output
from diffattn.jobs.outputs import encoding


class Measurements(NamedTuple):
    """The figures of each output by metric, and the errors that kept any from being measured."""

    figures: dict[Output, dict[str, float]]
    errors: dict[Output, str]


def frames_of(folder: Path, output: Output) -> list[Image.Image]:
    """Read an output's frames, followed by those of its later scenes."""
    fps = output.settings.get("fps")
    return [frame for name in output.files for frame in encoding.read(folder / name, fps)]


def measure(folder: Path, outputs: Sequence[Output], score: Score | None) -> Measurements:
    """Measure every output. A score that fails for one output does not stop the others."""
    found = Measurements({each: {} for each in outputs}, {})
    groups: dict[Output, list[Output]] = defaultdict(list)  # by baseline
    for each in outputs:
        groups[each.baseline or each] += [each] * bool(each.baseline)

    def rate(output: Output, frames: list[Image.Image]) -> None:
        bar.update()
        if seconds := output.notes["seconds"]:
            found.figures[output]["seconds"] = seconds
        try:
            found.figures[output] |= _scores(score, frames, output.text) if score else {}
        except Exception as error:  # whatever the user's function does
            if not found.errors:
                bar.write(f"The score failed on {output.files[0]}.\n{_trace(error)}", bar.fp)
            found.errors[output] = type(error).__name__  # its message could name a folder

    with tqdm(total=len(outputs), unit="output", desc="Measuring") as bar:
        for first, others in groups.items():
            plain = frames_of(folder, first) if others or score else []
            for each in others:
                frames = frames_of(folder, each)
                with contextlib.suppress(SettingError):  # a method may change the output's size
                    psnr, ssim = similarity(plain, frames)
                    found.figures[each] |= {"psnr": psnr, "ssim": ssim}
                rate(each, frames)
            rate(first, plain)  # last, since a score may change the frames that it gets
            for each in others:
                found.figures[each] |= _changes(found.figures[first], found.figures[each])
    return found


def _scores(score: Score, frames: list[Image.Image], prompt: str) -> dict[str, float]:
    """Return the user's score by its column's name. One that is not finite becomes NaN."""
    result = score(frames, prompt)
    is_table = isinstance(result, Mapping) and result
    named = {f"score.{key}": x for key, x in result.items()} if is_table else {"score": result}
    try:
        return {key: float(x) if math.isfinite(x) else math.nan for key, x in named.items()}
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"score should return a number or a dictionary of numbers, not {result!r:.80}."
        ) from None


def _changes(plain: dict[str, float], own: dict[str, float]) -> dict[str, float]:
    """Return an output's speed-up over its baseline, and the difference in each score."""
    shared = [name for name in own if name in plain]
    changes = {f"{x}_change": own[x] - plain[x] for x in shared if x != "seconds"}
    return changes | ({"speedup": plain["seconds"] / own["seconds"]} if "seconds" in shared else {})


def _trace(error: Exception) -> str:
    """Return an error's traceback without the frames of this file."""
    theirs = [x for x in traceback.extract_tb(error.__traceback__) if x.filename != __file__]
    return "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)])
