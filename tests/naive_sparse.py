"""The sparse methods in float64, from their formulas, on one row's whole attention matrices.

Each changes `logits` in place, and may return (keep, residual) for the picture's queries: their
output is then keep · output + residual. Nothing here is shared with diffattn's processors.
"""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from diffattn.kernels.planning.blocks import hilbert_order  # it has a test of its own

BLOCK = 4


@dataclass
class Row:
    q: torch.Tensor  # (heads, tokens, dim), with its scale
    k: torch.Tensor
    v: torch.Tensor
    logits: torch.Tensor  # with padding hidden
    base_scale: float  # the part of q's scale that is the model's own
    picture: slice
    grid: tuple
    tiles: list  # the picture's tokens
    step: int
    memory: dict  # for this layer and row, over the steps

    def __post_init__(self):
        self.pairs = self.logits[:, self.picture, self.picture]  # a view
        self.own = [x[:, self.picture] for x in (self.q, self.k, self.v)]
        self.places = torch.tensor([*itertools.product(*map(range, self.grid))])
        self.order = self.tiles
        self.dense, self.dense_lse = self.attention()

    def attention(self):
        logits = self.logits[:, self.picture]
        return logits.softmax(-1) @ self.v, logits.logsumexp(-1, keepdim=True)

    def members(self):
        """(blocks, tokens): 1 where the token is in the block."""
        return F.one_hot(torch.tensor(self.order).argsort() // BLOCK).T.double()

    def means(self, x):
        return self.members() @ x / self.members().sum(1, keepdim=True)

    def any_pair(self, allowed):
        return self.members() @ allowed.double() @ self.members().T > 0

    def keep_blocks(self, kept):
        self.keep_pairs(self.members().T @ kept.double() @ self.members() > 0)

    def keep_pairs(self, kept):
        self.pairs.masked_fill_(~kept, -math.inf)


def ranks(scores):
    return scores.argsort(descending=True).argsort()


def top_k(row, density=0.25):
    scores = row.means(row.own[0]) @ row.means(row.own[1]).mT
    row.keep_blocks(ranks(scores) < max(1, math.floor(density * scores.shape[-1])))


def count_for(shares, mass):
    return 1 + (shares.sort(descending=True).values.cumsum(-1) <= mass).sum(-1, keepdim=True)


def top_p(row, mass=0.6):
    weights = row.members().sum(1) * (row.means(row.own[0]) @ row.means(row.own[1]).mT).exp()
    shares = weights / weights.sum(-1, keepdim=True)
    row.keep_blocks(ranks(shares) < count_for(shares, mass))


def window(row, reach=(0, 1, 2)):
    row.keep_blocks(
        row.any_pair(((row.places[:, None] - row.places).abs() <= torch.tensor(reach)).all(-1))
    )


def rettention(row, density=0.25, refresh_every=3, ramp=0.04):
    per_frame = row.grid[1] * row.grid[2]
    place = torch.arange(len(row.places)) % per_frame
    row.keep_pairs((place[:, None] - place).abs() <= math.floor(density * per_frame) // 2)
    row.order = sorted(range(len(place)), key=lambda n: n % per_frame)
    if row.step - row.memory.get("step", -refresh_every) >= refresh_every:
        out, lse = row.attention()
        rho = (lse - row.dense_lse).exp().clamp(min=1e-6)
        row.memory.update(step=row.step, rho=rho, residual=row.dense - rho * out)
        return rho, row.memory["residual"]
    rho = row.memory["rho"]
    row.memory["rho"] = (rho + ramp).clamp(max=1)
    return rho, row.memory["residual"]


def rectified(row, density=0.2, mass=0.3):
    row.order = hilbert_order(row.grid).tolist()
    q, k, v = map(row.means, row.own)
    is_text = torch.ones(row.k.shape[1], dtype=torch.bool)
    is_text[row.picture] = False
    is_text &= row.logits[0, 0] > -math.inf
    text = (q @ row.k[:, is_text].mT).exp().sum(-1, keepdim=True)
    weights = torch.cat([row.members().sum(1) * (q @ k.mT).exp(), text], -1)
    p = weights / weights.sum(-1, keepdim=True)
    count = count_for(p, mass).clamp(min=max(1, math.floor(density * q.shape[1])))
    kept = (ranks(p) < count)[..., :-1] | row.any_pair(
        (row.places[:, None] - row.places).abs().amax(-1) <= 1
    )
    dq, dk = (
        row.means((x - row.members().T @ mean).abs())
        for x, mean in zip(row.own[:2], (q, k), strict=True)
    )
    p = p[..., :-1] * (~kept & ((q @ k.mT).abs() > (dq @ k.mT).abs() + (q @ dk.mT).abs()))
    row.keep_blocks(kept)
    return row.members().T @ (1 - p.sum(-1, keepdim=True)), row.members().T @ p @ v


def with_delta(method, every=BLOCK):
    def corrected(row):
        keep, residual = method(row) or (1.0, 0.0)
        error = row.dense - (keep * row.attention()[0] + residual)
        anchor = {token: row.order[n - n % every] for n, token in enumerate(row.order)}
        return keep, residual + error[:, [anchor[token] for token in sorted(anchor)]]

    return corrected


def centred(row):
    return row.pairs - row.pairs.mean(-1, keepdim=True)


def thresholds(steps=2, heads=2):
    return 0.02 + 0.03 * torch.arange(steps * heads).view(steps, heads)


def block_threshold(row):
    passed = centred(row) >= 4 * thresholds()[row.step, :, None, None]
    row.keep_blocks(row.any_pair(passed | torch.eye(len(row.places)).bool()))


def top_theta(row):
    p = row.logits[:, row.picture].softmax(-1)[..., row.picture]
    dropped, v = p * (centred(row) < thresholds()[row.step, :, None, None]), row.own[2]
    return 1.0, dropped @ (v.mean(1, keepdim=True) - v)


def token_prune(row, ratio=0.5):
    x = F.normalize(row.own[2].transpose(0, 1).flatten(1), dim=1)
    similarity = x @ x.T
    scores = similarity.sum(1) + 0.1 * torch.randn(
        len(x), generator=torch.Generator().manual_seed(row.step)
    )
    patches = {}
    for token, (t, y, column) in enumerate(row.places.tolist()):
        patches.setdefault((t, y // 2, column // 2), []).append(token)
    bases = [max(tokens, key=scores.__getitem__) for tokens in patches.values()]
    others = sorted(set(range(len(x))) - set(bases), key=lambda n: -similarity[n, bases].max())
    dropped = others[: math.floor(ratio * len(x))]
    row.pairs[:, :, dropped] = similarity[:, dropped] = -math.inf
    row.pairs[:, dropped] = row.pairs[:, similarity[dropped].argmax(1)]


def learned(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def sla_weights(dim):
    return learned({"weight": (dim, dim), "bias": (dim,), "damping": (2, 1, 1)})


def sla(row):
    top_k(row)
    q, k, v = row.own
    weights = (q / row.base_scale).softmax(-1) @ k.softmax(-1).mT
    parts = {name: each.double() for name, each in sla_weights(q.shape[-1]).items()}
    linear = weights @ v / (weights.sum(-1, keepdim=True) + 1e-5)
    return 1 - parts["damping"].abs(), F.linear(linear, parts["weight"], parts["bias"])


def rehyat_weights(dim):
    shapes = {
        "in": (dim, 3 * dim),
        "in_bias": (1, 3 * dim),
        "out": (3 * dim,) * 2,
        "out_bias": (1, 3 * dim),
    }
    return learned(
        {f"{side}_{name}": (2, *shape) for side in "qk" for name, shape in shapes.items()}
    )


def rehyat(row, chunk=1, overlap=1):
    q, k, _ = row.own
    w = {name: each.double() for name, each in rehyat_weights(q.shape[-1]).items()}

    def phi(x, side):
        y = (
            F.gelu(x @ w[f"{side}_in"] + w[f"{side}_in_bias"]) @ w[f"{side}_out"]
            + w[f"{side}_out_bias"]
        ).relu()
        return y ** torch.tensor([1, 2, 3]).repeat_interleave(x.shape[-1])

    frame = row.places[:, 0]
    first = (frame - frame % chunk)[:, None]
    row.keep_pairs((first - overlap <= frame) & (frame < first + chunk))
    linear = (
        phi(q / row.base_scale, "q")
        @ phi(k, "k").mT
        / ((chunk + overlap) * row.grid[1] * row.grid[2])
    )
    remembered = row.pairs.logsumexp(-1, keepdim=True) + linear.log()
    row.pairs[:] = torch.where(frame < first - overlap, remembered, row.pairs)
