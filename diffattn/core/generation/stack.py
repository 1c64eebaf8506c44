"""Processors placed on a model's layers, checked against the model and against each other."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from diffattn.compat import uncompiled
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.extend import Layer, Processor, SelectiveProcessor
from diffattn.extend.layers import layers_of, matching
from diffattn.extend.processor import STEP_HOOKS, taken_for_attn_processor
from diffattn.families import family_of
from diffattn.families.base import Branch, Family, Kind
from diffattn.prompts.words import Marked
from diffattn.protocols import Denoiser

BOTH: tuple[Branch, ...] = ("positive", "negative")


@dataclass(frozen=True, eq=False)
class Placement:
    """Says on which layers, heads and guidance branches of a model one processor acts."""

    processor: Processor
    heads: dict[Layer, Sequence[int] | None]  # of the layers that it applies to; None for all
    branches: tuple[Branch, ...]

    @property
    def name(self) -> str:
        return type(self.processor).__name__

    @property
    def rewrites(self) -> bool:
        return self.processor.defines("rewrite")

    @property
    def has_step_hooks(self) -> bool:
        """Return whether the processor acts around the denoiser or the scheduler too."""
        return any(map(self.processor.defines, STEP_HOOKS))

    @property
    def is_sparse(self) -> bool:
        return self.processor.required_kernel() == "own"

    def covers(self, step: int, steps: int) -> bool:
        """Return whether the processor is active in this step of a run of `steps`."""
        start, stop = self.processor.during
        return start <= step / steps < stop and self.processor.is_due(step)


class Stack:
    """Places processors on a model's layers, and raises if they do not fit it or each other."""

    def __init__(self, denoisers: Mapping[str, Denoiser], processors: Sequence[Processor]) -> None:
        self.denoisers = denoisers
        models = {name: uncompiled(model) for name, model in denoisers.items()}
        self.family = family_of(type(next(iter(models.values()))))
        self.layers = [
            layer
            for name, model in models.items()
            for layer in layers_of(model, self.family, prefix=f"{name}." * (len(models) > 1))
        ]
        for layer in self.layers:
            if isinstance(layer.module.processor, Processor):
                raise taken_for_attn_processor(layer.module.processor)
        self._probed_layers: dict[tuple[Layer, Kind], Layer] = {}
        self.placements: list[Placement] = []
        for each in processors:
            with error_field(type(each).__name__ if isinstance(each, Processor) else None):
                self.placements.append(_place(each, self.layers, self.family))
        self.has_step_hooks = any(each.has_step_hooks for each in self.placements)
        for first, second in itertools.combinations(self.placements, 2):
            with error_field(second.name):
                _check_compatible(first, second)
        _check_corrections(self.placements)

    def edited_layers(self) -> list[Layer]:
        return [
            layer for layer in self.layers if any(layer in each.heads for each in self.placements)
        ]

    def as_kind(self, layer: Layer, kind: Kind) -> Layer:
        """Return the layer relabelled with this inferred attention `kind`, cached for reuse."""
        if kind == layer.kind:
            return layer
        return self._probed_layers.setdefault((layer, kind), replace(layer, kind=kind))

    def refuse_tiles(self) -> None:
        """Raise if any processor needs the whole picture at once."""
        for each in self.placements:
            if each.processor.needs_grid or each.has_step_hooks:
                raise ModelError(
                    f"{each.name} works on the whole picture, and this pipeline denoises one tile "
                    "or segment of it at a time. Make it in one piece, or leave that method out.",
                    field=each.name,
                )

    def rewrite(self, prompt: str) -> Marked:
        """Return the prompt as parsed by the processor that reads markup, if there is one."""
        rewriter = next((each.processor for each in self.placements if each.rewrites), None)
        return rewriter.rewrite(prompt) if rewriter else Marked(prompt)


def unmet_requirement(processor: Processor, layers: Sequence[Layer], family: Family) -> str | None:
    """Return a message on why the processor cannot work in this model, or None if it can."""
    name, kinds = type(processor).__name__, processor.layer_kinds()
    if not (family.is_guess or any(layer.kind in kinds for layer in layers)):
        return f"{lacks_kind(processor)}. {family.limits}".strip()
    if family.is_guess and any(map(processor.defines, STEP_HOOKS)):
        need = "needs to know the model's inputs, which it changes or runs anew"
        return f"{name} {need}. {family.limits}"
    lack = processor.unmet_requirement(family)
    return lack and f"{name} {lack}."


def lacks_kind(processor: Processor) -> str:
    name, kinds = type(processor).__name__, " or ".join(processor.layer_kinds())
    return f"{name} needs {kinds} attention, and finds none in this model"


def _place(processor: Processor, layers: list[Layer], family: Family) -> Placement:
    if not isinstance(processor, Processor):
        raise SettingError(
            f"{processor!r} is not a processor. Pass instances, one by one: "
            "attach(pipe, first, second)."
        )
    name, kinds = type(processor).__name__, processor.layer_kinds()
    if reason := unmet_requirement(processor, layers, family):
        raise ModelError(reason)
    with error_field(f"{name}.layers"):
        chosen = {x for pattern in processor.layers or ["*"] for x in matching(pattern, layers)}
    if processor.layers is None:
        start, stop = processor.usual_depth
        chosen = {each for each in chosen if start <= each.block / each.blocks < stop} or chosen
    heads: dict[Layer, Sequence[int] | None] = {
        layer: None
        for layer in layers
        if layer in chosen and (layer.kind in kinds or family.is_guess)  # a probe will tell
    }
    branches = BOTH[:1] if processor.is_positive_only else BOTH
    if isinstance(processor, SelectiveProcessor):
        branches = BOTH if processor.branch == "both" else (processor.branch,)
        if processor.heads is not None:
            table = processor.heads if isinstance(processor.heads, dict) else {"*": processor.heads}
            listed: dict[Layer, set[int]] = {}
            for pattern, numbers in table.items():
                for layer in matching(pattern, layers):
                    listed.setdefault(layer, set()).update(numbers)
            heads = {layer: sorted(listed[layer]) for layer in heads if layer in listed}
    if not heads:
        raise SettingError(
            f"{name} works on {' and '.join(kinds)} attention, and none of the chosen layers is of "
            "that kind. Widen `layers=`."
        )
    for layer, used in heads.items():
        if used and layer.heads and max(used) >= layer.heads:
            raise SettingError(
                f"{name} names head {max(used)}, but {layer.name} has heads 0 to {layer.heads - 1}."
            )
    return Placement(processor, heads, branches)


def _check_compatible(a: Placement, b: Placement) -> None:
    if a.rewrites and b.rewrites:
        raise SettingError(
            f"{a.name} and {b.name} both read the prompt's markup. Keep one of them."
        )
    for one, other in ((a, b), (b, a)):
        if one.processor.drawn_prompts() and (workflow := other.processor.on_prompts_of):
            raise SettingError(
                f"{workflow} follows the words of its own prompts, which {one.name} replaces with "
                "others. Leave one of them out."
            )
    kernels = (a.processor.required_kernel(), b.processor.required_kernel())
    if set(kernels) in ({"own"}, {"own", "dense"}) and _overlap(a, b):
        raise kernel_clash(a, b, _overlap(a, b)[0])


def _overlap(a: Placement, b: Placement) -> list[Layer]:
    """Return the layers on which both processors are active at the same time."""
    starts, stops = zip(a.processor.during, b.processor.during, strict=True)
    return [layer for layer in a.heads if layer in b.heads and max(starts) < min(stops)]


def _check_corrections(placements: Sequence[Placement]) -> None:
    """Raise if a processor that corrects a sparse method has none to correct."""
    kernels = [each for each in placements if each.is_sparse]
    for each in placements:
        needs_one = each.processor.required_kernel() == "another's"
        if needs_one and not any(_overlap(each, other) for other in kernels):
            raise SettingError(
                f"{each.name} corrects a sparse method, and none shares its layers and steps. "
                "Add one.",
                field=each.name,
            )


def kernel_clash(a: Placement, b: Placement, layer: Layer) -> SettingError:
    return SettingError(
        f"{a.name} and {b.name} need different attention kernels on {layer.name} at the same step. "
        "Separate them with `layers=` or `during=`.",
        field=b.name,
    )
