"""Score the processors on pictures: `python -m benchmarks.effects [SECTION ...]`.

It prints Markdown tables and draws contact sheets. The cifar sections download their model, and
are skipped, with the reason, where they cannot.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

import torch

from benchmarks import effects
from benchmarks.effects import baseline, deleak, entropy, maps, piecewise, reweight
from benchmarks.effects.trials import WORLDS, Options
from diffattn.loading import pipelines

SECTIONS = {
    "judge": baseline.of_judge,
    "models": baseline.of_models,
    "reweight": reweight.score,
    "deleak": deleak.score,
    "maps": maps.score,
    "entropy": entropy.on_demos,
    "piecewise": piecewise.on_video,
    "entropy-cifar": entropy.on_cifar,
    "piecewise-cifar": piecewise.on_cifar,
}
for module in pkgutil.iter_modules(effects.__path__):
    if not module.name.startswith("_"):
        SECTIONS |= getattr(
            importlib.import_module(f"{effects.__name__}.{module.name}"), "SECTIONS", {}
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.effects", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument("--split", choices=("report", "tune"), default="report")
    parser.add_argument("--pairs", type=int, default=200, help="of prompt and seed, for each row")
    parser.add_argument("--model", action="append", choices=WORLDS, help="all by default")
    parser.add_argument("--out", type=Path, default=Path("outputs/effects"), help="for the sheets")
    given = parser.parse_args(arguments)
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    if given.pairs < 2:
        parser.error("an interval needs --pairs of 2 or more")

    options = Options(given.split, given.pairs, tuple(given.model or WORLDS), given.out)
    pipelines.hide_loading_bars()
    print(f"The {options.split} split, with 95% intervals. Contact sheets go to {options.out}.")
    for name in given.sections or SECTIONS:
        try:
            with torch.no_grad():
                SECTIONS[name](options)
        except OSError as error:
            if not name.endswith("cifar"):
                raise
            print(f"\nSkipped {name}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
