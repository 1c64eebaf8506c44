"""A model's attention layers, and choosing among them."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diffattn.errors import ModelError, SettingError, suggest
from diffattn.families.base import Family, Kind
from diffattn.protocols import Denoiser

Pattern = int | str


@dataclass(frozen=True, eq=False)
class Layer:
    """Names one attention module of a denoiser, with its kind and its block."""

    name: str  # with its denoiser's in front, if the pipeline has several
    path: str  # within its denoiser
    kind: Kind
    block: int  # counted in running order; a block's self- and cross-attention share a number
    blocks: int
    module: Any

    @property
    def heads(self) -> int | None:
        return getattr(self.module, "heads", None)


def layers_of(model: Denoiser, family: Family, prefix: str = "") -> list[Layer]:
    """Return the model's attention layers, in the order in which they run."""
    modules = {
        path: module for path, module in model.named_modules() if hasattr(module, "processor")
    }
    kinds = {path: kind for path in modules if (kind := family.kind(path, model))}
    if not kinds:
        raise ModelError(
            f"The attention of {type(model).__name__} cannot be reached: it has no layers with a "
            "diffusers attention processor. Models that fuse whole blocks, such as Nunchaku's, "
            "cannot be edited. Load the stock model; bitsandbytes and GGUF weights work."
        )
    paths = sorted(kinds, key=family.run_order)
    blocks = list(dict.fromkeys(map(_block_name, paths)))
    return [
        Layer(
            prefix + path,
            path,
            kinds[path],
            blocks.index(_block_name(path)),
            len(blocks),
            modules[path],
        )
        for path in paths
    ]


def _block_name(name: str) -> str:
    parent, _, last = name.rpartition(".")
    return name if last.isdigit() else parent


def matching(pattern: Pattern, layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers that match a block number, module name or glob. Raise if none does."""
    if isinstance(pattern, int):
        found = [layer for layer in layers if pattern in (layer.block, layer.block - layer.blocks)]
        advice = f"The blocks are numbered 0 to {layers[0].blocks - 1}."
    else:
        name = pattern.removesuffix(".processor")
        found = [
            layer
            for layer in layers
            if any(
                fnmatch.fnmatchcase(f"{each}.", f"{name}.*") for each in (layer.name, layer.path)
            )
        ]
        advice = suggest(name, [layer.name for layer in layers], most=4)
    if not found:
        raise SettingError(f"No attention layer matches {pattern!r}. {advice}")
    return found
