"""What each attention call holds, by the family's description or by a probe."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from diffattn.core.generation.spans import TokenSpans, at_level_of, spans_of
from diffattn.core.generation.stack import Placement, Stack, lacks_kind
from diffattn.core.probe.infer import Probed, Seen, probe
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Geometry, Layer
from diffattn.families.base import Family, Kind, Part
from diffattn.families.streams import Arguments, Request
from diffattn.families.tokens import Order, Tokens
from diffattn.protocols import Denoiser


class Layout(NamedTuple):
    kind: Kind
    spans: TokenSpans  # once the tokens are in order
    order: Order | None = None


class Layouts:
    """Of the attention calls in the latest evaluation."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self.probed: Probed | None = None  # where the model has no description

    def read(
        self,
        model: Denoiser,
        inputs: Arguments,
        request: Request | None,
        parts: Sequence[Part] | None,
    ) -> Tokens:
        family = self._stack.family
        tokens = family.tokens(inputs, getattr(model, "config", {}), request)
        if family.is_guess:
            return tokens._replace(text_length=self._probe(model, inputs, parts))
        order = tokens.order and _on_device(tokens.order, inputs["latents"].device)
        return tokens._replace(order=order)

    def of(
        self, layer: Layer, a: AttentionInputs, geometry: Geometry, tokens: Tokens
    ) -> Layout | None:
        if self.probed:
            return _inferred(layer, a, geometry, self.probed)
        return _described(layer, a, geometry, tokens)

    def _probe(self, model: Denoiser, inputs: Arguments, parts: Sequence[Part] | None) -> int:
        """Refuse what an unknown model does not show. Returns the length of its text."""
        own = set(model.modules())
        layers = [layer for layer in self._stack.layers if layer.module in own]
        self.probed = probed = probe(model, layers, inputs)
        is_empty_negative = parts == ("negative",) and not probed.has_words
        for each in () if is_empty_negative else self._stack.placements:
            chosen = [layer for layer in layers if layer in each.heads]
            if chosen and (lack := _unestablished(each, probed, chosen, parts is not None)):
                raise ModelError(f"{lack}. {self._stack.family.limits}")
        return min((len(x.text) for x in probed.calls.values() if x and x.text), default=0)


def _on_device(order: Order, device: torch.device) -> Order:
    return Order(*(places.to(device) for places in order))


def _described(
    layer: Layer, a: AttentionInputs, geometry: Geometry, tokens: Tokens
) -> Layout | None:
    """None for a call that is not the layer's main one."""
    order, counts = tokens.order if layer.kind == "joint" else None, (a.q.shape[2], a.k.shape[2])
    if order and order.key_count == counts[1]:
        counts = (order.keys.shape[1],) * 2
    elif order and geometry.family.main_call(layer.module) == Family.BY_SHAPE:
        return None
    return Layout(layer.kind, spans_of(layer, counts, a.row, geometry, tokens), order)


def _inferred(
    layer: Layer, a: AttentionInputs, geometry: Geometry, probed: Probed
) -> Layout | None:
    """None for a call that is not the picture's."""
    queries, keys = a.q.shape[2], a.k.shape[2]
    if probed.failure:
        is_self = queries == keys and layer.kind == "self"
        seen = Seen("self", range(keys), range(keys), range(0), None, None) if is_self else None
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
        order = _picture_asks(picture, keys, a.q.device)
    places = (picture.start, picture.stop), (picture.stop,) * 2, (seen.text.start, seen.text.stop)
    spans = TokenSpans(_geometry_of(seen, geometry), *(slice(*each) for each in places))
    return Layout(seen.kind, spans, order)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _picture_asks(picture: range, keys: int, device: torch.device) -> Order:
    return _on_device(Order.of_keys(range(keys), keys, picture), device)


def _geometry_of(seen: Seen, geometry: Geometry) -> Geometry:
    """The configuration's own where that agrees, since it knows the training size too."""
    usual = at_level_of(geometry, len(seen.queries))
    # Convolutions blur the changed cell, and leave nothing to check a UNet's levels by.
    if usual and (usual.grid == seen.grid or (seen.grid is None and seen.moved is None)):
        return usual
    return replace(geometry, probed=seen.grid, flat=None if seen.grid else len(seen.queries))


def _unestablished(
    each: Placement, probed: Probed, layers: Iterable[Layer], knows_rows: bool
) -> str | None:
    """What the processor needs in these layers of an unknown model, and the probe did not find."""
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
