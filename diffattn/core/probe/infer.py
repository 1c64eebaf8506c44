"""Inferring where an unknown model keeps its picture and its text among the tokens.

The "probe" is a few trial passes, which perturb in turn all latents, one latent cell and two words,
and look at which queries and keys change.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.core.probe import inputs as changes
from diffattn.core.probe.zero_attention import QKSample, sample_attention
from diffattn.extend import Layer
from diffattn.families.base import Kind
from diffattn.families.streams import Arguments
from diffattn.families.token_layout import Grid
from diffattn.protocols import Denoiser

STILL = 1e-3  # the share of the largest move up to which a token has not moved
CLEAR = 0.1  # the same where a pooled text stirs all tokens a little, if only by rounding
MAX_CACHED = 64  # probes of one model

CallShape = tuple[str, int, int]  # its layer's path, its queries and its keys


@dataclass(frozen=True)
class ProbedCall:
    """Describes an attention call in which the picture attends to itself or to the text."""

    kind: Kind
    queries: range  # the picture's
    keys: range  # the picture's; empty in cross-attention
    text: range  # among the keys
    grid: Grid | None
    moved: int | None  # the picture's token that the changed cell moved, if it moved no other


@dataclass(frozen=True)
class ProbeResult:
    """Holds each attention call's token layout as trial passes inferred it, or why they failed."""

    calls: dict[CallShape, ProbedCall | None] = field(
        default_factory=dict
    )  # None: not the picture's
    failure: str | None = None  # why the model could not be probed
    text_failure: str | None = None  # why its words cannot be told
    has_words: bool = True  # False for an empty prompt, which shows nothing

    @property
    def text_length(self) -> int:
        return min((len(x.text) for x in self.calls.values() if x and x.text), default=0)

    def __str__(self) -> str:
        if self.failure:
            return f"could not probe this unknown model, since {self.failure}"
        found = Counter(map(_summary, self.calls.values()))
        return "inferred by probing: " + "; ".join(f"{n} × {text}" for text, n in found.items())


def _summary(seen: ProbedCall | None) -> str:
    if seen is None:
        return "other attention, left alone"
    grid = "×".join(map(str, seen.grid)) if seen.grid else f"{len(seen.queries)} tokens"
    text = f" and text at keys {seen.text.start}-{seen.text.stop - 1}" if seen.text else ""
    return f"{seen.kind} attention with a picture of {grid}{text}"


_probed: "weakref.WeakKeyDictionary[Any, dict[object, ProbeResult]]" = weakref.WeakKeyDictionary()


def probe(model: Denoiser, layers: Sequence[Layer], inputs: Arguments) -> ProbeResult:
    """Infer each attention call's token layout from four trial passes, cached by input shape."""
    if failure := _reason_not_to_probe(model, layers, inputs):
        return ProbeResult(failure=failure)
    name, known = changes.text_name(inputs), _probed.setdefault(model, {})
    key = (_shapes(inputs), changes.stated_grid(inputs), name and changes.text_ends(inputs, name))
    if (found := known.get(key)) is None:
        if len(known) == MAX_CACHED:
            known.clear()
        try:
            found = known[key] = _infer(model, layers, inputs, name)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own code, on inputs that it never meets
            return ProbeResult(failure=f"a changed input raised {error!r}")
    return found


def _reason_not_to_probe(model: Denoiser, layers: Sequence[Layer], inputs: Arguments) -> str | None:
    latents = inputs["latents"]
    if not (len(latents) and isinstance(latents[0], Tensor) and latents[0].is_floating_point()):
        return "its first input is not a batch of latents"
    if compat.is_cached(model, compat.model_hooks(model)):
        return "its cache would keep the probe's passes"
    if any(
        "cache" in name and x and not isinstance(x, bool | str)
        for name, x in inputs.items()
        if not isinstance(x, Tensor)
    ):
        return "it is given a cache, which would keep the probe's passes"
    if any(compat.parallel_config(layer.module.processor) for layer in layers):
        return "its tokens are spread over devices"
    return None


def _shapes(value: Any) -> object:
    if isinstance(value, dict):
        return tuple((name, _shapes(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_shapes, value))
    return value if isinstance(value, bool) else getattr(value, "shape", value is None)


def _infer(
    model: Denoiser, layers: Sequence[Layer], inputs: Arguments, name: str | None
) -> ProbeResult:
    ends = changes.text_ends(inputs, name) if name else ()
    plain = sample_attention(model, layers, inputs)
    picture = sample_attention(model, layers, changes.with_picture_changed(inputs))
    cell = sample_attention(model, layers, changes.with_one_cell_changed(inputs))
    words = plain
    if name and any(ends):
        words = sample_attention(model, layers, changes.with_two_words_changed(inputs, name))
    length = max(map(len, changes.text_rows(inputs, name))) if name else 0

    calls: dict[CallShape, ProbedCall | None] = {}
    grids: dict[int, Grid | None] = {}
    lost = []
    for base, by_picture, by_cell, by_words in zip(plain, picture, cell, words, strict=True):
        queries, keys = _moved(base.q, by_picture.q), _moved(base.k, by_picture.k)
        seen, count = None, base.k.shape[1]
        if queries is None or keys is None:
            lost.append(base.path)
            seen = ProbedCall("self", range(count), range(count), range(0), None, None)
            seen = seen if count == base.q.shape[1] else None
        elif queries:
            text = _text_keys(base, by_words, keys, ends, length)
            lost += [base.path] * (text is None)
            seen = _classify(base, queries, keys, text or range(0))
        if seen and queries:
            moves = _moves(base.q, by_cell.q)[0, queries.start : queries.stop]
            if len(queries) not in grids:  # deeper layers may have mixed their tokens
                grids[len(queries)] = _grid(inputs, moves)
            is_sharp = int((moves > STILL * moves.max()).sum()) == 1
            moved = int(moves.argmax()) if is_sharp else None
            seen = replace(seen, grid=grids[len(queries)], moved=moved)
        shape = (base.path, base.q.shape[1], count)
        if calls.setdefault(shape, seen) != seen:
            lost += [base.path] * any(x and x.text for x in (seen, calls[shape]))
            calls[shape] = _common(seen, calls[shape])
    failure = f"the picture and the text cannot be told apart in {lost[0]}" if lost else None
    if not any(seen and seen.text for seen in calls.values()):
        failure = failure or "no key of the picture's attention follows the words of a text"
    return ProbeResult(calls, text_failure=failure, has_words=any(ends))


def _moves(before: Tensor, after: Tensor) -> Tensor:
    return (after - before).norm(dim=2)


def _moved(before: Tensor, after: Tensor) -> range | None:
    """Return the range of tokens that differ between `before` and `after`.

    Returns None if they are not consecutive, or not the same in every row of the batch.
    """
    moves = _moves(before, after)
    moved = moves > STILL * moves.max()
    places = moved[0].nonzero()[:, 0].tolist()
    run = range(places[0], places[-1] + 1) if places else range(0)
    return run if len(run) == len(places) and (moved == moved[0]).all() else None


def _text_keys(
    base: QKSample, changed: QKSample, picture: range, ends: Sequence[Any], length: int
) -> range | None:
    """Return which keys are text, by comparing a `base` pass with one where two words `changed`.

    `ends` has those words' positions in each prompt, and `length` is the text's token count. The
    range is empty if no key outside `picture` differs. Returns None if the keys that differ do not
    match the two words.
    """
    moves = _moves(base.k, changed.k)
    moves[:, picture.start : picture.stop] = 0
    if not moves.max() > CLEAR * base.k.norm(dim=2).median():
        return range(0)
    if len(moves) % len(ends):
        return None
    starts = set()
    for row, own in zip(moves.unflatten(0, (len(ends), -1))[:, 0], ends, strict=True):
        if own:
            moved = (row > CLEAR * row.max()).nonzero()[:, 0].tolist()
            is_pair = len(moved) == 2 and moved[1] - moved[0] == own[1] - own[0]
            starts.add(moved[0] - own[0] if is_pair else -1)
    if len(starts) != 1 or (start := starts.pop()) < 0:
        return None
    stop = picture.start if start < picture.start else moves.shape[1]
    return range(start, min(start + length, stop))


def _classify(base: QKSample, queries: range, keys: range, text: range) -> ProbedCall | None:
    if not keys:
        return ProbedCall("cross", queries, keys, text, None, None) if text else None
    is_square = base.q.shape[1] == base.k.shape[1] and queries == keys
    if is_square or len(keys) == len(queries) == base.q.shape[1]:
        return ProbedCall("joint" if text else "self", queries, keys, text, None, None)
    return None


def _common(a: ProbedCall | None, b: ProbedCall | None) -> ProbedCall | None:
    """Return one layout for two calls of the same layer and shape that were inferred differently.

    It is self-attention without text, or None unless both have the picture at the same tokens.
    """
    if a and b and (a.queries, a.keys) == (b.queries, b.keys) and a.keys:
        return ProbedCall("self", a.queries, a.keys, range(0), a.grid, None)
    return None


def _grid(inputs: Arguments, moves: Tensor) -> Grid | None:
    """Return the one grid that puts the perturbed latent cell at the peak of `moves`, or None."""
    fitting = {grid for grid, token in changes.grids(inputs, len(moves)) if token == moves.argmax()}
    return fitting.pop() if len(fitting) == 1 and moves.any() else None
