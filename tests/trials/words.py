"""DeLeak's compact preset."""

import itertools
import math

import torch

from diffattn import DeLeak
from tests import naive, tiny
from tests.trials import WITH_TEXT, Trial

SUBJECTS = ("cow", "horse")


def discs(frame):
    """From z-scores (subjects, height, width) to each token's subject, or None."""
    places = [*itertools.product(*map(range, frame.shape[1:]))]

    def blurred(subject, y, x):
        return frame[subject, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].mean()

    claims, left = {}, set(range(len(frame)))
    while free := [(s, place) for s in sorted(left) for place in places if place not in claims]:
        subject, peak = max(free, key=lambda each: blurred(each[0], *each[1]))
        left.remove(subject)
        area, distances = int((frame[subject] > 1).sum()), [math.dist(peak, p) for p in places]
        for place, distance in zip(places, distances, strict=True):
            if area and distance <= sorted(distances)[area - 1]:
                claims[place] = min(claims.get(place, (math.inf,)), (distance, subject))
    return [claims[place][1] if place in claims else None for place in places]


class Compact(naive.Hooks):
    def bias(self, at, logits):
        if at.part != "+" or at.kind == "self":
            return logits
        names = [name for name, _ in naive.attention_modules(tiny.denoiser(at.pipe))]
        names = sorted(filter(at.case.kind, names), key=lambda x: x.startswith("up_blocks"))
        blocks = [*dict.fromkeys(name.rpartition(".")[0] for name in names)]
        clock = (at.step + blocks.index(at.layer.rpartition(".")[0]) / len(blocks)) / at.steps
        p, keys = logits.softmax(-1).mean(0)[at.picture], [*map(at.keys_of, SUBJECTS)]
        z = []
        for n, own in enumerate(keys):
            history = at.memory.setdefault((at.output, n), [])
            history.append(math.exp(clock / 0.11) * p[:, own].sum(-1).view(at.grid))
            mean = naive.mean_map(history, at.grid)
            z.append((mean - mean.mean()) / mean.std())
        if clock < 0.125:
            return logits
        owners = [owner for frame in torch.stack(z, 1) for owner in discs(frame)]
        for n, own in enumerate(keys):
            for query, owner in zip(at.picture, owners, strict=True):
                logits[:, query, own] += {n: math.log(1.2), None: -1}.get(owner, -math.inf)
            for query in keys[1 - n] if at.kind == "joint" else ():
                logits[:, query, own] = -math.inf
        return logits


TRIALS = {
    "DeLeak compact": Trial(
        WITH_TEXT,
        lambda _: DeLeak(SUBJECTS, preset="compact"),
        {"hooks": [Compact()]},
        lambda _: DeLeak(SUBJECTS, preset="compact", strength=1, image_text=False),
        cases=("sd", "sd3", "flux", "pixart", "wan", "mochi"),
        stacked_on=("flux", "wan"),
        stacked_with=("Reweight", "Piecewise", "Maps"),
    )
}
