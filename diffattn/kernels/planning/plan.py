"""The Plan that describes a sparse attention call, and the operations that backends provide.

A probe is the scaled mean query of a block. The tail is all key blocks that are approximated. A
pair of a query block and a key block is exact if it gets full attention.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

EMPTY = -1


class Tail(NamedTuple):
    """Holds the keys and values that replace the key blocks which are not computed exactly.

    They are float32, unless the backend that executes them made them in a layout of its own.

    To a query q of block i, key block j is one key with the logit s q·keys[j] + log_weights[i, j]
    and the value values[j] + s q @ slope + offsets[i]. The slope has no bound, so the output is
    then clamped to ±bounds, which exact attention never exceeds.
    """

    keys: Tensor  # (batch, heads, key blocks, dim)
    values: Tensor  # (batch, heads, key blocks, value dim)
    log_weights: Tensor  # (batch, heads, query blocks, key blocks); -inf where exact or empty
    slope: Tensor | None = None  # (batch, heads, dim, value dim)
    offsets: Tensor | None = None  # (batch, heads, query blocks, value dim)
    bounds: Tensor | None = None  # (batch, heads, 1, value dim)


class Summaries(NamedTuple):
    """Holds statistics of each key block, as (batch, heads, blocks, dim). An empty block has 0."""

    k_means: Tensor
    k_variances: Tensor
    v_means: Tensor
    slope: Tensor | None = None  # of all blocks together, as in a Tail
    v_variances: Tensor | None = None  # (batch, heads, blocks), summed over the channels
    v_bounds: Tensor | None = None  # the largest |v| of all blocks together, as in a Tail


class SampledQueries(NamedTuple):
    """Holds a few scaled queries of each head, at which the approximation's error is measured."""

    probes: Tensor  # (batch, heads, probes, dim): the means of the sampled query blocks
    queries: Tensor  # (batch, heads, samples, dim): equally many from each of those blocks, in turn
    levels: Tensor  # (batch, heads, probes, key blocks): the level from which each pair is exact


class Filter(NamedTuple):
    """Holds rules that drop single query-key pairs from attention, by distance or by low logit.

    A Plan can have a Filter only if it approximates no blocks, that is, if it has no Tail.
    """

    # A band: (tokens,). A query does not see keys whose position is over 1 from its own.
    positions: Tensor | None = None
    # A threshold: keys with a logit below the query's floor keep their weight, and not their value.
    floors: Tensor | None = None  # (batch, heads, queries)
    substitute: Tensor | None = None  # (batch, heads, 1, value dim): their value instead


class Sparsity(NamedTuple):
    """Holds the settings that decide which block pairs are computed exactly, and how many."""

    variant: str
    density: float | Tensor  # a tensor has one for each row of the batch, and needs "adaptive"
    text_blocks: Sequence[int] = (0, 0)  # the first blocks of queries, and of keys: always exact
    tolerance: float | None = None  # for "adaptive", in place of the density


class Plan(NamedTuple):
    """Says which tokens form each block, and which pairs of blocks are computed exactly.

    `queries` and `keys` hold token numbers as int32, with any EMPTY slots last in their block.
    Every query lies in exactly one slot; a key in no slot is not attended to.
    """

    queries: Tensor  # (batch, heads, query blocks, block size)
    keys: Tensor  # (batch, heads, key blocks, block size)
    exact: Tensor  # bool (batch, heads, query blocks, key blocks)
    tail: Tail | None = None
    filter: Filter | None = None
    packed: tuple[Tensor, ...] = ()  # k and v in the backend's own layout, if planning made that
    mean_key: Tensor | None = None  # (batch, heads, 1, dim). With it, q·k is in 8 bits; see int8
    densities: Tensor | None = None  # (batch, heads): the exact share of the picture's pairs


class BlockedInputs(NamedTuple):
    """Holds attention's inputs, with their token numbers cut into blocks as in a Plan."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Tensor
    keys: Tensor
    scale: float


class BackwardInputs(NamedTuple):
    """Holds the output's gradient, the log-sum-exp and softmax's row term, for a backward pass."""

    out_gradient: Tensor  # do: (batch, heads, queries, value dim)
    lse: Tensor  # (batch, heads, queries), like delta; +inf for a query with no keys
    delta: Tensor  # do·o − dlse


class Backend(Protocol):
    """Lists the operations that every backend module provides. All statistics are float32."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Run the plan, and return the output and the log-sum-exp."""

    def gradients(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, upstream: BackwardInputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return dq, dk and dv through the plan's fully computed blocks. It must have no Filter.

        Over those blocks, with P = exp(s q·k − lse) and dS = s P (do·v − delta):
        dq = Σ dS k,  dk = Σ dS q,  dv = Σ P do.
        """

    def moments(self, x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return each block's mean and variance by channel, or 0: (batch, heads, blocks, dim).

        Numbers that are not finite count as 0, so that one bad token cannot spoil the others.
        """

    def covariance(self, k: Tensor, v: Tensor, blocks: Tensor, k_means: Tensor) -> Tensor:
        """Return Σ_j Σ_{n∈j} (k_n − k_means_j)ᵀ v_n, as (batch, heads, dim, value dim)."""

    def probe_peak(self, probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
        """Return the top logit of each query in `probes` per block: (batch, heads, n, blocks)."""

    def best(self, scores: Tensor, count: int) -> Tensor:
        """Return a boolean mask of the `count` highest scores along the last axis."""


class PlanningBackend(Backend, Protocol):
    """Lists the further operations with which `grouping` and `selection` plan on a backend.

    The Triton backend lacks them, and has its own `by_content`, `into_blocks` and `plan_grouped`.
    """

    def best(self, scores: Tensor, count: int | Tensor) -> Tensor:
        """Return a mask of each row's `count` highest scores. A tensor gives a count per row."""

    def as_multiplied(self, x: Tensor, k: Tensor) -> Tensor:
        """Return float32 x, rounded as this backend rounds it when multiplying it with k."""

    def group(
        self, x: Tensor, metric: Tensor, order: Tensor, wanted: Tensor, block_size: int
    ) -> Tensor:
        """Return `order` permuted so that similar tokens of x share a block, in `wanted` heads."""

    def tilted(self, probe: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Summaries:
        """Return each key block's statistics, with its tokens weighted by softmax(probe·k).

        `probe` is one query per head. The slope is the mean covariance of k and v within blocks.
        """

    def probe_mass(self, probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
        """Return the log-sum-exp of each query in `probes` per block: (batch, heads, n, blocks)."""

    def probe_values(
        self, probes: Tensor, k: Tensor, v: Tensor, blocks: Tensor, shifts: Tensor
    ) -> Tensor:
        """Return Σ_j Σ_{n∈j} exp(q_i·k_n + shifts_ij) v_n for each query q_i in `probes`.

        j runs over the key blocks. `shifts` must keep every weight below 1.
        """

    def own_logits(self, inputs: BlockedInputs, centres: Tensor) -> Tensor:
        """Return max s q_n·(k_n − centres_i) over tokens n in both query block i and key block j.

        The shape is (batch, heads, query blocks, key blocks), with -inf where there is no such n.
        """

    def sampled_errors(
        self,
        sampled: SampledQueries,
        k: Tensor,
        v: Tensor,
        blocks: Tensor,
        summaries: Summaries,
        levels: int,
    ) -> tuple[Tensor, Tensor]:
        """Return sampled queries' squared errors at `levels` densities, and squared outputs.

        The shapes are (batch, heads, samples, levels) and (batch, heads, samples).
        """
