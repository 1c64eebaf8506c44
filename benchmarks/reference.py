"""The kernels' formulas in float64, with the whole attention matrix. Slow, for checking only.

Nothing here is shared with the fast code. The tests and the benchmarks both compare with it.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffattn.kernels.backends.reference import attention as attention

Blocks = list[list[int]]


def runs(tokens: Sequence[int], size: int) -> Blocks:
    """Cut a list of tokens into consecutive blocks of `size`. The last may be shorter."""
    return [list(tokens[start : start + size]) for start in range(0, len(tokens), size)]


def in_8_bits(q: Tensor, k: Tensor, visible: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return one head's q and k after int8 rounding, as floats, and a log-sum-exp correction.

    Keys are rounded relative to the mean of the `visible` keys. The correction, which is not yet
    scaled, is (q − rounded q)·that mean.
    """

    def rounded(x: Tensor) -> Tensor:
        step = x.abs().amax(1, keepdim=True) / 127
        return (x / step).round().nan_to_num() * step

    q, k = q.double(), k.double()
    mean = k[list(visible)].mean(0)
    return rounded(q), rounded(k - mean) + mean, (q - rounded(q)) @ mean


class Head:
    """Computes piecewise attention for one head, whose tokens are given in blocks.

    q, k and v are (tokens, dim). `variant` is "pisa", "pisa-bias", "grouped", "refined" or
    "adaptive". A selection lists the exact key blocks of each query block.
    """

    def __init__(
        self, qkv: Sequence[Tensor], blocks: Sequence[Blocks], scale: float, variant: str
    ) -> None:
        self.q, self.k, self.v = q, k, _ = [x.double() for x in qkv]
        (self.query_blocks, self.key_blocks), self.scale, self.variant = blocks, scale, variant
        self.live = [j for j, keys in enumerate(self.key_blocks) if keys]
        self.is_refined = variant in ("refined", "adaptive")
        mean_query = torch.stack([q[rows].mean(0) for rows in self.query_blocks]).mean(0)
        # A block's keys count equally, or if refined by the attention of the mean query.
        tilt = self.is_refined * scale
        self.weights = [(tilt * k[keys] @ mean_query).softmax(0) for keys in self.key_blocks]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted mean and variance of x in each key block: (blocks, dim)."""
        blocks = [(w, x[keys]) for w, keys in zip(self.weights, self.key_blocks, strict=True)]
        means = [w @ rows for w, rows in blocks]
        return torch.stack(means), torch.stack([w @ (rows - w @ rows) ** 2 for w, rows in blocks])

    def covariance(self, j: int) -> Tensor:
        """Return C_j = n_j Σ w_n (k_n − k̄_j)ᵀ v_n of key block j."""
        w, k, v = self.weights[j], self.k[self.key_blocks[j]], self.v[self.key_blocks[j]]
        return len(k) * (k - w @ k).T * w @ v

    def slope(self) -> Tensor:
        """Return C / T: the sum of the key blocks' covariances over the number of their keys."""
        total = sum(map(self.covariance, self.live), self.k.T @ self.v * 0)
        return total / max(1, sum(map(len, self.key_blocks)))

    def log_mass(self, rows: list[int]) -> Tensor:
        """Return ln Σ exp(s q̄·k_n) over each key block, for the mean q̄ of these queries."""
        logits = self.scale * self.k @ self.q[rows].mean(0)
        return torch.stack([logits[keys].logsumexp(0) for keys in self.key_blocks])

    def scores(self) -> Tensor:
        """Return scores that rank block pairs for full attention: (query blocks, key blocks)."""
        k_means, k_variances = self.moments(self.k)
        if self.variant.startswith("pisa"):
            q_means = torch.stack([self.q[rows].mean(0) for rows in self.query_blocks])
            norms = torch.stack([self.covariance(j).norm() for j in range(len(k_means))])
            bias = (self.variant == "pisa-bias") * (norms + 1e-5).log()
            return self.scale * q_means @ k_means.T + bias
        scores = []
        for rows in self.query_blocks:
            variance = k_variances @ self.q[rows].var(0, correction=0)
            plain = self.log_mass(rows).log_softmax(0) + (variance + 1e-30).log()
            scores.append(self._log_errors(rows) if self.variant == "adaptive" else plain)
        table = torch.stack(scores)
        return table.scatter(1, table.argmax(1, keepdim=True), math.inf)

    def _log_errors(self, rows: list[int]) -> Tensor:
        """Return the log of the squared error that these queries expect from each key block."""
        q, k, scale, mass = self.q, self.k, self.scale, self.log_mass(rows)
        (k_means, k_variances), (v_means, v_variances) = self.moments(k), self.moments(self.v)
        sizes = q.new_tensor([len(keys) for keys in self.key_blocks])
        sizes = sizes / sizes.sum().clamp(min=1)
        variance_of_keys = sizes @ (k_variances + (k_means - sizes @ k_means) ** 2)
        probe, variance = scale * q[rows].mean(0), scale**2 * q[rows].var(0, correction=0)
        shares = (mass / (1 + 0.2 * variance @ variance_of_keys).sqrt()).softmax(0).nan_to_num()
        centre, distances = shares @ k_means, (v_means - shares @ v_means).square().sum(1)
        for j, keys in enumerate(self.key_blocks):
            for n in set(rows) & set(keys) if len(q) == len(k) else ():
                total = mass.logsumexp(0) + (scale * q[n] - probe) @ centre
                shares[j] = max(shares[j], (scale * q[n] @ k[n] - total).clamp(max=0).exp())
        spread = (k_variances @ variance) * (distances + v_variances.sum(1))
        return 2 * shares.log() + (spread + 1e-30).log()

    def select(self, density: float) -> Blocks:
        """Return for each query block the key blocks that get full attention at this density."""
        scores, rows = self.scores().tolist(), range(len(self.query_blocks))
        count = max(1, math.floor(density * len(self.key_blocks) + 1e-9))
        if self.variant.startswith("pisa"):
            return [sorted(self.live, key=row.__getitem__, reverse=True)[:count] for row in scores]
        per_row = density * len(self.key_blocks) if self.variant == "adaptive" else count
        pairs = sorted(itertools.product(rows, self.live), key=lambda x: -scores[x[0]][x[1]])
        chosen = pairs[: round(per_row * len(rows))]
        return [[j for row, j in chosen if row == i] for i in rows]

    def terms(self, selection: Blocks) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, a mask of the approximated ones, and a correction to the values.

        The correction is one vector per query, added to the value of each key that it approximates.
        `selection` lists the exact key blocks of each query block. The attention to any other block
        is spread over its keys in proportion to `self.weights`. Tokens in no block stay exact.
        """
        q, k, v, scale = self.q, self.k, self.v, self.scale
        logits, k_means, slope = scale * q @ k.T, self.moments(k)[0], self.slope()
        approximate = torch.zeros_like(logits, dtype=torch.bool)
        corrections = q.new_zeros(len(q), v.shape[1])
        for block, kept in zip(self.query_blocks, selection, strict=True):
            # PISA is the same expansion around 0, in place of the block's mean query.
            probe = q[block].mean(0) * (not self.variant.startswith("pisa"))
            rows, steps = torch.tensor(block)[:, None], scale * (q[block] - probe)
            tail = [(j, self.key_blocks[j], self.weights[j]) for j in self.live if j not in kept]
            for j, keys, w in tail:
                mass = (scale * k[keys] @ probe).logsumexp(0) + steps @ k_means[j]
                logits[rows, keys] = mass[:, None] + w.log()
                approximate[rows, keys] = True
            if tail:
                shares = (scale * torch.cat([k[keys] for _, keys, _ in tail]) @ probe).softmax(0)
                missed = shares @ torch.cat([v[keys] - w @ v[keys] for _, keys, w in tail])
                corrections[block] = missed + (self.variant != "grouped") * steps @ slope
        return logits, approximate, corrections

    def output(
        self, logits: Tensor, approximate: Tensor, corrections: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, given the three tensors from `Head.terms`."""
        p = logits.softmax(-1).nan_to_num()
        out = p @ self.v + (p * approximate).sum(-1, keepdim=True) * corrections
        return out, logits.logsumexp(-1)

    def attend(self, density: float, hidden: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Return the output and log-sum-exp of piecewise attention at this density.

        `hidden` lists masked keys, which get no attention and must not be in any key block.
        """
        logits, approximate, corrections = self.terms(self.select(density))
        logits[:, list(hidden)] = -math.inf
        out, lse = self.output(logits, approximate, corrections)
        bound = self.v.index_fill(0, torch.tensor(hidden, dtype=torch.int64), 0).abs().amax(0)
        return out.clamp(-bound, bound) if self.is_refined else out, lse
