"""The edits that a processor can ask for, in the order in which they apply.

    q, k, v = Inputs(q, k, v)
    logits = (Scale · s q·k + Channels) · Gain + Bias, beside those of ExtraKeys
    probabilities = softmax(logits) · Weight
    result = Output(probabilities @ v)

`keys` are positions among the call's keys, and under sparsity they must be exact (text always is).
Tensors beside them broadcast to (batch, heads, queries, len(keys)).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend.attention import AttentionInputs
from diffattn.extend.tensors import checked_tensor

Positions = tuple[int, ...]
SMALLEST_KEEP = 1e-6


@dataclass(frozen=True)
class Inputs:
    """Replace q, k and v with what the field `change(q, k, v)` returns, in the same shapes.

    It must not write into the tensors that it gets.
    """

    change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Scale:
    """Multiply every logit. A tensor broadcasts to (batch, heads, 1, 1)."""

    factor: float | Tensor


@dataclass(frozen=True)
class Channels:
    """Add queries @ keys.mT to the logits, as further channels of q and k. Both must be finite.

    In a half-precision model, float32 ones keep about 16 bits, at three times the channels.
    """

    queries: Tensor  # broadcasts to (batch, heads, queries, rank)
    keys: Tensor  # broadcasts to (batch, heads, keys, rank)
    of_words: bool = False  # whether it has a meaning only with this call's text; see Recompute


@dataclass(frozen=True)
class ExtraKeys:
    """Add more keys and values to the same softmax. They stay exact under sparsity.

    For a bias by group of queries and group of keys, give one edit for each group of keys.
    """

    k: Tensor  # broadcasts to (batch, heads, extra keys, dim), like v
    v: Tensor
    query_bias: Tensor | None = None  # broadcasts to (batch, heads, queries, 1); -inf hides them
    key_bias: Tensor | None = None  # broadcasts to (batch, heads, 1, extra keys); -inf hides
    channels: Channels | None = None  # between the queries and these keys
    of_words: bool = False  # as in Channels


class Approximation(NamedTuple):
    """Holds sparse attention's output and log-sum-exp, for a Correct edit or an error check.

    They include any Scale edit, but not yet the edits to single keys, such as Gain and Bias.
    """

    attention: AttentionInputs
    out: Tensor  # in at least float32
    lse: Tensor
    query_order: Tensor | None


class Correction(NamedTuple):
    """Corrects sparse attention: the output of `queries` becomes keep · output + residual.

    It acts like one more key with probability 1 − keep. So boosting a word later takes probability
    from the correction, as it does from every real key.
    """

    queries: slice
    keep: float | Tensor  # broadcasts to (batch, heads, queries, 1); at least SMALLEST_KEEP counts
    residual: Tensor


class Attended(NamedTuple):
    """Holds what a Kernel returns: the output, and each query's log-sum-exp."""

    out: Tensor
    lse: Tensor
    density: float | Tensor | None = None  # the share of the picture's pairs that was exact
    query_order: Tensor | None = None  # the picture's queries, block by block: (..., n)
    correct: Callable[[Approximation], Correction] | None = None


def checked_result(result: object, what: str, q: Tensor, v: Tensor) -> Attended:
    """Return a kernel's result for these inputs as an Attended, or raise if it does not fit."""
    if not isinstance(result, tuple):
        raise SettingError(f"{what} must return Attended(out, lse), with each query's log-sum-exp.")
    (out, lse, *more), rows = result, q.shape[:3]
    out = checked_tensor(out, f"`out` of {what}", (*rows, v.shape[3]), q, exact=4)
    return Attended(out, checked_tensor(lse, f"`lse` of {what}", rows, q, exact=3), *more)


# From q, k, v, key mask and scale: an Attended, or just its output and log-sum-exp.
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Attended | tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Kernel:
    """Replace dense attention by `run(q, k, v, key_mask, scale)`, which returns an Attended."""

    run: Run
    backend: str
    density: float | None = None  # where `run` does not say
    audit: Callable[[Approximation], None] | None = None  # sees the result of all corrections
    # False if `run` learns, remembers or chooses from q, k and v, so that it can take neither
    # further channels nor a second set of them.
    is_general: bool = True


@dataclass(frozen=True)
class Correct:
    """An edit that adjusts the output of another processor's sparse Kernel, if there is one.

    `respond` gets the approximate result, and returns the Correction to apply to it.
    """

    respond: Callable[[Approximation], Correction]


class Unedited(Protocol):
    """Lets a Probe's `respond` read the attention probabilities before it decides on edits.

    They already include Scale, Channels and ExtraKeys, but no other edit.
    """

    def of(self, keys: Positions) -> Tensor:
        """Return the probabilities of the Probe's keys: (batch, heads, queries, len(keys))."""

    def between(self, row: int, queries: Tensor, keys: Tensor, heads: Iterable[int]) -> Tensor:
        """Return one batch row's probabilities for any keys, summed over heads: (queries, keys)."""


@dataclass(frozen=True)
class Probe:
    """An edit that first reads the attention to `keys`, and then decides how to change it.

    `respond` gets the unedited probabilities, and returns the edits to apply in the same call.
    """

    keys: Positions
    respond: Callable[[Unedited], Iterable["Gain | Bias | Forbid"]]


@dataclass(frozen=True)
class Gain:
    """Multiply some keys' logits."""

    keys: Positions
    factor: Tensor


@dataclass(frozen=True)
class Bias:
    """Add to some keys' logits. Adding ln w weights them by w in the softmax; -inf removes them."""

    keys: Positions
    amount: Tensor


@dataclass(frozen=True)
class Forbid:
    """An edit that stops `queries` from attending to `keys` wherever `pairs` is True.

    It applies to picture tokens in one batch row. Only a Probe's `respond` may return it.
    """

    row: int
    queries: Tensor
    keys: Tensor
    pairs: Tensor  # bool (heads or 1, queries, keys)


@dataclass(frozen=True)
class Weight:
    """Multiply some keys' probabilities, for all queries alike, without renormalising."""

    keys: Positions
    factor: Tensor


@dataclass(frozen=True)
class Observe:
    """Receive some keys' final probabilities: (batch, heads, queries, len(keys))."""

    keys: Positions
    record: Callable[[Tensor], None]


class Recompute(Protocol):
    """Lets an Output edit compute attention again, with all edits but Observe and Output."""

    @property
    def attention(self) -> AttentionInputs:
        """Return the call's inputs, after all Inputs edits."""

    def __call__(
        self, *, same_text: bool = True, bias: Bias | None = None, **changes: Tensor | None
    ) -> Tensor:
        """Return attention recomputed with the `q`, `k`, `v` or `mask` given as keywords.

        The result is (batch, heads, queries, dim), and a new `v` may have any dim. `bias` is an
        additional edit for this result only. Pass `same_text=False` if the keys are of another
        text, which drops the edits to words. The number of keys may then differ, unless there is a
        Kernel.

        The edits that Probes returned the first time are reused. ExtraKeys stay in the softmax, but
        their values count as 0 if `v` is given without `k`.
        """

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each slice of the queries with its attention probabilities after all edits.

        Each tensor is (batch, heads, queries in the slice, keys), with those of ExtraKeys last.
        Raises a SettingError if a Kernel has replaced dense attention.
        """

    @property
    def values(self) -> Tensor:
        """Return the values that the probabilities of `chunks` weigh: (batch, heads, keys, dim)."""


@dataclass(frozen=True)
class Output:
    """Change the result, (batch, heads, queries, dim). Several apply in the order attached.

    A `change` that only watches returns None, and alters neither the route nor the result.
    """

    change: Callable[[Tensor, Recompute], Tensor | None]


KeyEdit = Probe | Gain | Bias | Weight | Observe
Edit = Inputs | Scale | Channels | ExtraKeys | Kernel | Correct | KeyEdit | Output

E = TypeVar("E")


def all_of(kind: type[E], edits: Iterable[object]) -> list[E]:
    """Return the edits that are of this class."""
    return [edit for edit in edits if isinstance(edit, kind)]
