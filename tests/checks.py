"""Assertions that several test files share."""

import contextlib
from unittest import mock

import pytest
import torch

import diffattn
from diffattn.kernels import operators
from tests import naive, tiny
from tests.trials import QUICK

before_and_after = pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])


@contextlib.contextmanager
def attached(pipe, processors, switch_on, is_first):
    """Switch a feature on before attaching or after. Gives the attachment and call arguments."""
    arguments = switch_on(pipe) if is_first else None
    with diffattn.attach(pipe, *processors) as run:
        arguments = arguments if is_first else switch_on(pipe)
        yield run, {**QUICK, **(arguments if isinstance(arguments, dict) else {})}


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


def check(family, processors, stack, prompt=tiny.PROMPT, marked_up=None, plain=None, **arguments):
    """The processors equal the reference, far more closely than the plain pipeline does."""
    case, pipe = family
    expected, expected_maps = naive.run(case, pipe, stack, prompt, **arguments)
    with diffattn.attach(pipe, *processors):
        actual = case.run(pipe, **{"prompt": prompt, **(marked_up or {})}, **arguments)
    assert distance(actual, expected) < 5e-5
    if stack != naive.Stack(mapped=stack.mapped):
        plain = case.run(pipe, prompt, **arguments) if plain is None else plain
        assert distance(actual, expected) < distance(plain, expected) / 20
    for word, want in expected_maps.items():
        have = processors[-1][word]
        assert have.shape == (want.shape if case.grid[0] > 1 else want[:, 0].shape)
        torch.testing.assert_close(have.double().view_as(want), want, atol=2e-5, rtol=1e-3)
    return actual


@contextlib.contextmanager
def orders_formed():
    """The orders that grouping makes meanwhile, and each head's density, for `naive.Stack`.

    The reference cannot form its own: its keys differ in the seventh digit, and among a run's
    thousands of medians some two tokens lie closer than that. Grouping has tests of its own.
    """
    orders, group, attend = [], operators.group, operators.piecewise_attention

    def watched(*arguments):
        sides = group(*arguments)
        orders.extend(map(list, zip(*(side.cpu() for side in sides), strict=True)))
        return sides

    def with_densities(*arguments):
        results = attend(*arguments)
        for row, densities in zip(orders[-len(results[2]) :], results[2].cpu(), strict=False):
            row.append(densities)
        return results

    with mock.patch.multiple(operators, group=watched, piecewise_attention=with_densities):
        yield orders


def snapshot(pipe):
    modules = [
        m
        for part in pipe.components.values()
        if isinstance(part, torch.nn.Module)
        for m in part.modules()
    ]
    return (
        type(pipe),
        {name for name in vars(pipe) if not name.startswith("_")},
        "step" in vars(pipe.scheduler),
        [(getattr(m, "processor", None), len(m._forward_pre_hooks)) for m in modules],
        ["forward" in vars(m) for m in modules],
        # transformers adds forward hooks of its own at the first call.
        [x for m in modules for x in m._forward_hooks.values() if "diffattn" in x.__module__],
    )
