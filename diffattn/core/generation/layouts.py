"""Where picture and text tokens lie in each attention call, by the model's Family or by trial."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from diffattn.core.generation.stack import Placement, Stack, lacks_kind
from diffattn.core.probe.infer import ProbedCall, ProbeResult, probe
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Geometry, Layer
from diffattn.families.base import Family, Kind, Part
from diffattn.families.streams import Arguments
from diffattn.families.token_layout import Extras, Order, Tokens
from diffattn.protocols import Denoiser

DEEPEST_LEVEL = 7


class Layout(NamedTuple):
    """Says which of an attention call's tokens are the picture, reference images and text.

    If `order` is set, the slices refer to the tokens after they have been rearranged by it.
    """

    kind: Kind
    geometry: Geometry
    picture: slice
    references: slice
    text: slice
    order: Order | None


def checked_probe(
    stack: Stack, model: Denoiser, inputs: Arguments, parts: Sequence[Part] | None
) -> ProbeResult:
    """Return an unregistered model's token layout, inferred from trial forward passes.

    Raises if a processor needs something that they did not reveal, such as where the text lies.
    """
    own = set(model.modules())
    layers = [layer for layer in stack.layers if layer.module in own]
    probed = probe(model, layers, inputs)
    is_empty_negative = parts == ("negative",) and not probed.has_words
    for each in () if is_empty_negative else stack.placements:
        chosen = [layer for layer in layers if layer in each.heads]
        if chosen and (lack := _missing_from_probe(each, probed, chosen, parts is not None)):
            raise ModelError(f"{lack}. {stack.family.limits}", field=each.name)
    return probed


def described_layout(
    layer: Layer, a: AttentionInputs, geometry: Geometry, tokens: Tokens
) -> Layout | None:
    """Return where picture and text lie among a call's tokens, by the model's Family.

    Returns None for an auxiliary call that is not to be edited. Raises if the counts do not fit.
    """
    order, counts = tokens.order if layer.kind == "joint" else None, (a.q.shape[2], a.k.shape[2])
    if order and order.key_count == counts[1]:
        counts = (order.keys.shape[1],) * 2
    elif order and geometry.family.main_call(layer.module) == Family.BY_SHAPE:
        return None
    family, (queries, keys) = geometry.family, counts
    extras, text_length = tokens.extras, tokens.text_length
    if a.row is not None:  # its padding has been taken out
        text_length = min(text_length, keys - math.prod(geometry.grid) - sum(extras))
    if layer.kind == "self" and queries == math.prod(geometry.grid):  # before the others join
        extras = Extras()
    text = 0 if layer.kind == "self" else text_length
    joined = text if layer.kind == "joint" else 0
    count = queries - joined - sum(extras)

    fitted = _geometry_with(geometry, count)
    if fitted is None or keys != (text if layer.kind == "cross" else queries):
        raise ModelError(
            f"{layer.name} has {queries} queries and {keys} keys, which do not fit the grid "
            f"{geometry.grid} and {text_length} tokens of text. diffattn does not support "
            "pipelines that add or merge tokens: use a stock one, or leave the layer out with "
            "`layers=`."
        )
    start = extras.before + (joined if family.text_first else 0)
    stop = start + count
    text_start = 0 if family.text_first else keys - text
    return Layout(
        layer.kind,
        fitted,
        slice(start, stop),
        slice(stop, stop + extras.references),
        slice(text_start, text_start + text),
        order,
    )


def probed_layout(
    layer: Layer, a: AttentionInputs, geometry: Geometry, probed: ProbeResult
) -> Layout | None:
    """Return a call's token layout as trial passes inferred it, or None if it has no picture."""
    queries, keys = a.q.shape[2], a.k.shape[2]
    if probed.failure:
        is_self = queries == keys and layer.kind == "self"
        seen = (
            ProbedCall("self", range(keys), range(keys), range(0), None, None) if is_self else None
        )
    elif (layer.path, queries, keys) in probed.calls:
        seen = probed.calls[layer.path, queries, keys]
    else:
        raise ModelError(
            f"{layer.name} has {queries} queries and {keys} keys, which it had not when the model "
            f"was probed. {geometry.family.limits}"
        )
    if seen is None:
        return None
    picture, order = seen.keys or seen.queries, None
    if seen.keys and queries != keys:
        order = _picture_queries_order(picture, keys, a.q.device)
    places = (picture.start, picture.stop), (picture.stop,) * 2, (seen.text.start, seen.text.stop)
    own, references, text = (slice(*each) for each in places)
    return Layout(seen.kind, _probed_geometry(seen, geometry), own, references, text, order)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _picture_queries_order(picture: range, keys: int, device: torch.device) -> Order:
    return Order.of_keys(range(keys), keys, picture).to(device)


def _probed_geometry(seen: ProbedCall, geometry: Geometry) -> Geometry:
    """Return the Geometry (token grid) of an attention call that trial passes examined.

    The one from the model's config is used if it fits, since only that knows the training size.
    """
    usual = _geometry_with(geometry, len(seen.queries))
    # Convolutions blur the changed cell, and leave nothing to check a UNet's levels by.
    if usual and (usual.grid == seen.grid or (seen.grid is None and seen.moved is None)):
        return usual
    return replace(geometry, probed=seen.grid, flat=None if seen.grid else len(seen.queries))


def _missing_from_probe(
    each: Placement, probed: ProbeResult, layers: Iterable[Layer], knows_rows: bool
) -> str | None:
    """Return a message on what the processor needs and the inferred layout lacks, or None."""
    processor, paths = each.processor, {layer.path for layer in layers}
    needs_words = (
        each.rewrites or processor.required_words() or "self" not in processor.layer_kinds()
    )
    if needs_words and (reason := probed.failure or probed.text_failure):
        return f"{each.name} needs to know where the text lies, and {reason}"
    if not knows_rows and (needs_words or len(each.branches) == 1):
        return (
            f"{each.name} needs to know each row's prompt and guidance branch, and the denoiser's "
            "text cannot be traced to them"
        )
    kinds = {seen.kind for (path, *_), seen in probed.calls.items() if seen and path in paths}
    return None if probed.failure or kinds & {*processor.layer_kinds()} else lacks_kind(processor)


def _geometry_with(geometry: Geometry, tokens: int) -> Geometry | None:
    """Return the geometry of the UNet level whose grid has this many tokens, or None."""
    levels = range(DEEPEST_LEVEL + 1 if geometry.family.halves_grid else 1)
    changes: list[dict[str, Any]] = [{"level": level} for level in levels]
    if geometry.inner:  # the last layer of a shrunk level may have its full size again
        changes.append({"level": 1, "inner": None})
    grids = (replace(geometry, **each) for each in changes)
    return next((each for each in grids if math.prod(each.grid) == tokens), None)
