"""Check and time the kernels: `python -m benchmarks.kernels [SECTION ...]`.

It runs on a GPU if there is one. `targets`, `profile`, `sweep` and `tiles` need only torch, and
Triton on a GPU. A section whose other packages or downloads are missing is skipped, with the
reason.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import clips, fidelity, measure, models, speed, steps, tiles
from diffattn.kernels import backends


def main() -> None:
    options = argparse.Namespace()
    sections: dict[str, Callable[[], None]] = {
        "targets": lambda: speed.run("Speed as a multiple of dense", speed.targets()),
        "profile": speed.profile,
        "sweep": lambda: speed.run("Lengths and densities", speed.sweep()),
        "error": lambda: fidelity.on_dinov2(options.split),
        "demo": lambda: fidelity.on_demo(options.split),
        "chart": lambda: fidelity.chart(options.split, options.chart),
        "clip": lambda: clips.run(options.split, options.clips),
        "cache": lambda: clips.with_caches(options.split, options.clips),
        "wan": models.wan_block,
        "flux": models.flux_attention,
    }
    if measure.ON_GPU:
        sections |= {"steps": steps.run, "tiles": tiles.run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}; all by default"
    )
    parser.add_argument("--split", choices=("report", "tune"), default="report")
    parser.add_argument("--clips", type=int, default=32, help="the prompts of `clip` and `cache`")
    parser.add_argument("--chart", type=Path, default=Path("outputs/speed-error.png"))
    parser.parse_args(namespace=options)
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(sections)}")

    print(f"{measure.machine()}; backend {backends.choose(None, measure.DEVICE)}")
    for name in options.sections or sections:
        try:
            with torch.no_grad():
                sections[name]()
        except (ImportError, OSError) as error:
            print(f"\nSkipped {name}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
