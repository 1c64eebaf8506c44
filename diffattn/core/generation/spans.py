"""Where the picture and the text lie among the tokens of one attention call."""

import math
from dataclasses import replace
from typing import NamedTuple

from diffattn.errors import ModelError
from diffattn.extend import Geometry, Layer
from diffattn.families.tokens import Extras, Tokens

DEEPEST_LEVEL = 7


class TokenSpans(NamedTuple):
    geometry: Geometry
    picture: slice  # of the queries; outside cross-attention, of the keys too
    references: slice  # likewise: the tokens of other pictures, which follow the picture's
    text: slice  # of the keys; in joint attention, of the queries too


def at_level_of(geometry: Geometry, tokens: int) -> Geometry | None:
    """The geometry of the layers that have this many tokens of the picture, if any can."""
    levels = range(DEEPEST_LEVEL + 1 if geometry.family.halves_grid else 1)
    grids = (replace(geometry, level=level) for level in levels)
    return next((each for each in grids if math.prod(each.grid) == tokens), None)


def spans_of(
    layer: Layer, counts: tuple[int, int], row: int | None, geometry: Geometry, given: Tokens
) -> TokenSpans:
    """`counts` are those of the queries and the keys."""
    family, (queries, keys) = geometry.family, counts
    extras, text_length = given.extras, given.text_length
    if row is not None:  # its padding has been taken out
        text_length = min(text_length, keys - math.prod(geometry.grid) - sum(extras))
    if layer.kind == "self" and queries == math.prod(geometry.grid):  # before the others join
        extras = Extras()
    text = 0 if layer.kind == "self" else text_length
    joined = text if layer.kind == "joint" else 0
    tokens = queries - joined - sum(extras)

    fitted = at_level_of(geometry, tokens)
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
