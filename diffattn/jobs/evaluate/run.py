"""Evaluating a batch's folder: reading its manifest, measuring, and writing the three files."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from diffattn import files
from diffattn.errors import SettingError
from diffattn.jobs.evaluate import measuring, metrics
from diffattn.jobs.evaluate.grid import grid
from diffattn.jobs.evaluate.tables import Tables
from diffattn.jobs.evaluate.variants import Output, outputs_of
from diffattn.jobs.outputs import manifest

NAMES = METRICS, SUMMARY, GRID = "metrics.csv", "summary.csv", "grid.png"
_DIGESTS = ".diffattn-evaluation.json"  # which tells the files of an evaluation from the user's


def evaluate(folder: Path, out: Path, score: Path | None = None) -> tuple[str, int]:
    """Measure the outputs in a batch's folder, and write the tables and the grid to `out`.

    Returns the summary as text, and the number of outputs for which the `score` file failed.
    """
    _check_replaceable(out)
    if not (outputs := outputs_of(_intact_lines(folder))):
        raise SettingError(
            f"{folder} has no outputs that a {manifest.NAME} lists. Name the --out folder of a "
            "`diffattn batch`."
        )
    measured = measuring.measure(folder, outputs, metrics.read_score(score) if score else None)
    tables = Tables(outputs, measured)
    with files.staging(out) as stage:
        tables.write_metrics(stage / METRICS)
        tables.write_summary(stage / SUMMARY)
        grid(folder, outputs, measured).save(stage / GRID)
        (stage / _DIGESTS).write_text(json.dumps([files.digest(stage / x) for x in NAMES]))
        with files.locked(out / files.FOLDER_LOCK):
            _check_replaceable(out)
            files.commit({out / name: stage / name for name in (*NAMES, _DIGESTS)})
    for caveat in _caveats(outputs, measured):
        warnings.warn(caveat, stacklevel=2)
    return tables.text(), len(measured.errors)


def _check_replaceable(out: Path) -> None:
    """Raise if one of the three names belongs to a file that no evaluation left as it is."""
    files.check_writable(out / METRICS)
    ours = []
    with contextlib.suppress(OSError, ValueError):
        ours = [*json.loads((out / _DIGESTS).read_bytes())]
    for path in (out / name for name in NAMES):
        if os.path.lexists(path) and not (path.is_file() and files.digest(path) in ours):
            raise SettingError(
                f"{path} would be replaced, and `evaluate` did not write it as it is. Move it, or "
                "name another folder with --out."
            )


def _intact_lines(folder: Path) -> Iterator[manifest.Line]:
    lost = []
    for line in manifest.lines(folder):
        if intact := manifest.verified(folder, line):
            yield intact
        else:
            lost.append(line["file"])
    if lost:
        warnings.warn(
            f"Outputs with a missing or changed file are left out: {len(lost):,}, such as "
            f"{lost[0]}. Run the batch again to make them.",
            stacklevel=2,
        )


def _caveats(outputs: Sequence[Output], measured: measuring.Measurements) -> Iterator[str]:
    """Yield what a reader of the tables must know about their gaps and their accuracy."""
    paired = [each for each in outputs if each.baseline]
    processed = sum(not each.is_plain for each in outputs)
    if not paired or len(paired) < processed:
        yield (
            f"{len(paired):,} of {processed:,} processed outputs have a baseline to be measured "
            "against. Run the batch again with --baseline, or let it finish. If a workflow or an "
            "observer is your own, give its file with --plugin."
        )
    if unlike := sum("psnr" not in measured.figures[each] for each in paired):
        yield f"Outputs of another size than their baselines have no PSNR or SSIM: {unlike:,}."
    if lossy := {each.settings["format"] for each in paired} - {"png", "webm"}:
        yield (
            f"PSNR and SSIM include the error of compression as .{', .'.join(sorted(lossy))}. For "
            "exact figures, run the batch with --format png, or for videos with --format webm."
        )
    scores = ([x for key, x in each.items() if key != "ssim"] for each in measured.figures.values())
    if gaps := sum(any(map(math.isnan, each)) for each in scores):
        yield f"Outputs without a finite score or change are left out of its means: {gaps:,}."
