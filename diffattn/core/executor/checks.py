"""Checking each processor's edits before they are merged, so that an error can name it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

from diffattn.errors import SettingError, error_field
from diffattn.extend import (
    Bias,
    Call,
    Channels,
    Correct,
    Correction,
    ExtraKeys,
    Forbid,
    Gain,
    Inputs,
    Kernel,
    Observe,
    Output,
    Probe,
    Scale,
    Weight,
    constant,
)
from diffattn.extend.edits import KeyEdit, Positions, checked_result
from diffattn.extend.tensors import checked_tensor


def checked(edits: Iterable[Any] | None, call: Call) -> list[Any]:
    """Return the edits on the call's device, and raise for one that does not fit the call."""
    fitting = [_checked(edit, call) for edit in edits or ()]
    if call.layer.kind != "self":
        return fitting
    # Words have no keys here, and an empty edit would still cost the layer its fastest kernel.
    return [edit for edit in fitting if not isinstance(edit, Gain | Bias | Weight) or edit.keys]


def _checked(edit: Any, call: Call, keys: int | None = None) -> Any:
    a, name = call.attention, call.log.processor
    what = f"{name}'s {type(edit).__name__} in {call.layer.name}"
    (batch, heads, queries, dim), keys = a.q.shape, a.k.shape[2] if keys is None else keys

    def fit(part: str, x: Any, *shape: int, exact: int = 0) -> Any:
        x = constant(x, a.q.device) if isinstance(x, float | int) and not exact else x
        return checked_tensor(x, f"`{part}` of {what}", (batch, heads, *shape), a.q, exact)

    def named(function: Callable[..., Any], check: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` wrapped to give `check(result, *arguments)` in place of its result.

        Errors from either are attributed to the processor `name`.
        """
        return error_field(name)(lambda *given: check(function(*given), *given))

    def inputs(new: Any, *old: Any) -> Any:
        if not isinstance(new, tuple | list) or len(new) != 3:
            raise SettingError(f"The function of {what} must return q, k and v.")
        return [fit("qkv"[n], x, *old[n].shape[2:], exact=4) for n, x in enumerate(new)]

    def output(new: Any, old: Any, _: Any) -> Any:
        return None if new is None else fit("out", new, *old.shape[2:], exact=4)

    def correction(new: Any, found: Any) -> Correction:
        own, keep, residual = new
        count, width = found.out[:, :, own].shape[2:]
        keep = keep if isinstance(keep, float | int) else fit("keep", keep, count, 1)
        return Correction(own, keep, fit("residual", residual, count, width, exact=4))

    def attended(new: Any, q: Any, k: Any, v: Any, *_: Any) -> Any:
        new = checked_result(new, what, q, v)
        return new._replace(correct=new.correct and named(new.correct, correction))

    if isinstance(edit, KeyEdit):
        edit = replace(edit, keys=tuple(edit.keys))
        if not _are_keys(edit.keys, keys):
            raise SettingError(
                f"The keys of {what} must be different whole numbers from 0 to {keys - 1}, such as "
                "call.find(words).positions."
            )
    match edit:
        case Scale(float() | int()):
            return edit
        case Scale():
            return Scale(fit("factor", edit.factor, queries, 1))
        case Gain() | Weight():
            rows = queries if isinstance(edit, Gain) else 1
            return replace(edit, factor=fit("factor", edit.factor, rows, len(edit.keys)))
        case Bias():
            return replace(edit, amount=fit("amount", edit.amount, queries, len(edit.keys)))
        case Channels():
            rank = edit.queries.shape[-1]
            of_queries = fit("queries", edit.queries, queries, rank, exact=1)
            return replace(
                edit, queries=of_queries, keys=fit("keys", edit.keys, keys, rank, exact=1)
            )
        case ExtraKeys(k, v, by_query, by_key, channels):
            count = k.shape[-2]
            return ExtraKeys(
                fit("k", k, count, dim, exact=2),
                fit("v", v, count, a.v.shape[3], exact=2),
                None if by_query is None else fit("query_bias", by_query, queries, 1),
                None if by_key is None else fit("key_bias", by_key, queries, count),
                channels and _checked(channels, call, count),
                edit.of_words,
            )
        case Inputs():
            return Inputs(named(edit.change, inputs))
        case Output():
            return Output(named(edit.change, output))
        case Observe():
            return replace(edit, record=error_field(name)(edit.record))
        case Probe():
            return replace(
                edit, respond=named(edit.respond, functools.partial(_answers, edit, call))
            )
        case Correct():
            return Correct(named(edit.respond, correction))
        case Kernel():
            audit = edit.audit and error_field(name)(edit.audit)
            return replace(edit, run=named(edit.run, attended), audit=audit)
    raise SettingError(f"{what} is not an edit. Yield those of diffattn.extend, one by one.")


@functools.lru_cache(maxsize=64)
def _are_keys(keys: Positions, count: int) -> bool:
    are_inside = all(isinstance(key, Integral) and 0 <= int(key) < count for key in keys)
    return are_inside and len(set(keys)) == len(keys)


def _answers(probe: Probe, call: Call, answers: Iterable[Any] | None, _: object) -> list[Any]:
    found = [each if isinstance(each, Forbid) else _checked(each, call) for each in answers or ()]
    for each in (each for each in found if not isinstance(each, Forbid)):
        if not (isinstance(each, Gain | Bias) and set(each.keys) <= set(probe.keys)):
            raise SettingError(
                f"{call.log.processor}'s Probe in {call.layer.name} may answer only with a Gain or "
                "a Bias of its own keys. Yield other edits beside it."
            )
    return found
