"""Entropy, Rollout and LogQuantize, from whole matrices."""

from collections import defaultdict

import torch

import diffattn
from diffattn.processors.analysis.entropy import Entropy
from diffattn.processors.analysis.log_quantize import LogQuantize
from diffattn.processors.analysis.rollout import Rollout
from tests import naive, tiny
from tests.checks import distance
from tests.trials import QUICK, WITH_ITSELF, WITH_TEXT, Trial

WORDS = ("cow", "horse")


class Seen(naive.Hooks):
    """Every call of the positive branch with its probabilities, by output and step."""

    def __init__(self):
        self.calls = defaultdict(lambda: defaultdict(list))

    def output(self, at, out, p, v):
        if at.part == "+":
            self.calls[at.output][at.step].append((at, p))
        return out


def observed(name, observer, *others, prompt=tiny.PROMPT, **reference):
    """Run the observer, and give what the reference saw."""
    case, pipe, seen = tiny.CASES[name], tiny.shared_pipe(name), Seen()
    naive.run(case, pipe, naive.Stack(hooks=(seen,), **reference), prompt, **QUICK)
    with diffattn.attach(pipe, *others):
        unwatched = case.run(pipe, prompt, **QUICK)
    with diffattn.attach(pipe, observer, *others):
        assert torch.equal(case.run(pipe, prompt, **QUICK), unwatched)
    return [[*steps.values()] for steps in seen.calls.values()]


def assert_maps(actual, expected):
    torch.testing.assert_close(actual.double().view_as(expected), expected, atol=2e-5, rtol=1e-3)


def entropy_holds(name, attention="self", *others, **reference):
    def of(at, p):
        p = p / p.sum(-1, keepdim=True)
        return -torch.xlogy(p, p).sum(-1).mean(0)[at.picture].view(at.grid)

    entropy = Entropy(attention=attention)
    expected = [
        naive.mean_map(
            [
                of(at, p)
                for calls in steps
                for at, p in calls
                if (at.kind == "cross") == (attention == "cross")
            ],
            tiny.CASES[name].grid,
        )
        for steps in observed(name, entropy, *others, **reference)
    ]
    assert_maps(entropy["entropy"], torch.stack(expected))


def rolled_out(calls, word):
    """The product of square matrices over [the text's tokens, all others]."""
    reader, p = next((at, p) for at, p in calls if at.kind != "self")
    text = len(reader.text)
    size = p.shape[1] + (text if reader.kind == "cross" else 0)
    product = identity = torch.eye(size, dtype=torch.float64)
    for at, p in calls:
        queries = keys = torch.arange(text, size)
        if at.kind == "cross":
            keys = torch.arange(text)
        elif at.kind == "joint":
            queries = keys = torch.arange(size).roll(0 if at.case.text_first else -text)
        attention = identity.clone()  # a token that asks nothing keeps what it has
        attention[queries] = 0
        attention[queries[:, None], keys] = p.mean(0)
        product = (identity + attention) / 2 @ product
    columns = [key - int(reader.text[0]) for key in reader.keys_of(word)]
    return product[queries[at.picture]][:, columns].sum(-1).view(at.grid)


def rollout_holds(name, *others, **reference):
    rollout = Rollout(WORDS, per="step")
    seen = observed(name, rollout, *others, **reference)
    for word in WORDS:
        expected = torch.stack(
            [torch.stack([rolled_out(calls, word) for calls in steps]) for steps in seen]
        )
        assert expected.std() > 1e-3
        assert_maps(rollout.split(word), expected)
        assert_maps(rollout[word], expected.mean(1))


def quantised(p, bits, exact):
    """(heads, queries, keys), whose first `exact` keys stay as they are."""
    rest = p[..., exact:]
    levels = rest.max() / 2 ** torch.arange(2**bits, dtype=torch.float64)
    nearest = (rest.log()[..., None] - levels.log()).abs().argmin(-1)
    return torch.cat([p[..., :exact], levels[nearest] * (rest > 0)], -1)


class Quantised(naive.Hooks):
    def output(self, at, out, p, v):
        has_start_token = at.kind == "cross" and at.case.streams[0][1] == 1
        return quantised(p, 2, exact=int(has_start_token)) @ v


def quantising_holds(name):
    """Looser than for others, since rounding can tip a probability on to the next level."""
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    expected, _ = naive.run(case, pipe, naive.Stack(hooks=(Quantised(),)), **QUICK)
    with diffattn.attach(pipe, LogQuantize(bits=2)):
        error = distance(case.run(pipe, **QUICK), expected)
    assert error < min(1e-3, distance(case.run(pipe, **QUICK), expected) / 50)


def _without_fixed_tokens(name):
    return {"sd": "a UNet", "audioldm2": "a UNet", "ddpm": "no text"}.get(name)


TRIALS = {
    "Entropy": Trial(WITH_ITSELF, lambda _: Entropy(), check=entropy_holds),
    "Rollout": Trial(
        WITH_TEXT, lambda _: Rollout(WORDS), check=rollout_holds, refused=_without_fixed_tokens
    ),
    "LogQuantize": Trial(
        WITH_TEXT | WITH_ITSELF,
        lambda _: LogQuantize(bits=2),
        {"hooks": [Quantised()]},
        check=quantising_holds,
        cases=(*tiny.FIRST_OF_EACH_FAMILY, "sdxl"),  # whose probabilities underflow float32
    ),
}
