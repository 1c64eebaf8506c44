"""Check and time the kernels: `python -m benchmarks.kernels [SECTION ...]`.

It runs on a GPU if there is one, and in the dtype that the variable DTYPE names: by default
bfloat16 on a GPU and float32 on a CPU. `targets`, `profile`, `sweep` and `tiles` need only torch,
and Triton on a GPU. A section whose other packages or downloads are missing is skipped, with the
reason.
"""

import argparse
from collections.abc import Callable

import torch

from benchmarks import backward, clips, fidelity, measure, models, speed, steps, tiles
from diffattn.kernels import backends


def main() -> None:
    options = argparse.Namespace()
    sections: dict[str, Callable[[], None]] = {
        "targets": lambda: speed.run("Speed as a multiple of dense", speed.targets()),
        "profile": speed.profile,
        "sweep": lambda: speed.run("Lengths and densities", speed.sweep()),
        "longest": lambda: speed.run("The longest video", speed.longest()),
        "backward": lambda: backward.run(options.split),
        "calls": lambda: fidelity.on_vjepa(options.split),
        "encoder": lambda: fidelity.whole_encoder(options.split),
        "tolerance": lambda: fidelity.tolerance(options.split),
        "dinov2": lambda: fidelity.on_dinov2(options.split),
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
    parser.add_argument("--clips", type=int, default=16, help="prompts for `clip` and `cache`")
    parser.parse_args(namespace=options)
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(sections)}")

    print(f"{measure.machine()}; backend {backends.for_device(None, measure.DEVICE)}")
    for name in options.sections or sections:
        try:
            with torch.no_grad():
                sections[name]()
        except (ImportError, OSError) as error:
            print(f"\nSkipped {name}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
