"""Where the picture and the text lie among the tokens of one attention call."""

import math
from dataclasses import replace
from typing import NamedTuple

from diffattn.core.vocabulary.attention import AttentionInputs
from diffattn.core.vocabulary.geometry import Geometry
from diffattn.core.vocabulary.layers import Layer
from diffattn.errors import ModelError
from diffattn.families.base import Extras

DEEPEST_LEVEL = 7


class TokenSpans(NamedTuple):
    geometry: Geometry
    picture: slice  # of the queries; outside cross-attention, of the keys too
    references: slice  # likewise: the tokens of other pictures, which follow the picture's
    text: slice  # of the keys; in joint attention, of the queries too


def spans_of(
    layer: Layer, a: AttentionInputs, geometry: Geometry, extras: Extras, text_length: int
) -> TokenSpans:
    family, queries, keys = geometry.family, a.q.shape[2], a.k.shape[2]
    if a.row is not None:  # its padding has been taken out
        text_length = min(text_length, keys - math.prod(geometry.grid) - sum(extras))
    text = 0 if layer.kind == "self" else text_length
    joined = text if layer.kind == "joint" else 0
    tokens = queries - joined - sum(extras)

    levels = range(DEEPEST_LEVEL + 1 if family.halves_grid else 1)
    grids = (replace(geometry, level=level) for level in levels)
    fitted = next((each for each in grids if math.prod(each.grid) == tokens), None)
    if fitted is None and family.is_guess:
        fitted = replace(geometry, flat=tokens)
    if fitted is None or keys != (text if layer.kind == "cross" else queries):
        raise ModelError(
            f"{layer.name} has {queries} queries and {keys} keys, which do not fit the grid "
            f"{geometry.grid} and {text_length} tokens of text. diffattn does not support "
            "pipelines that add or merge tokens: use a stock one, or leave the layer out with "
            "`layers=`."
        )
    start = extras.before + (joined if family.text_first else 0)
    stop = start + tokens
    text_start = 0 if family.text_first else keys - text
    return TokenSpans(
        fitted,
        slice(start, stop),
        slice(stop, stop + extras.references),
        slice(text_start, text_start + text),
    )
