"""Regions, SocialDirector, HeadScale, InContextBrush and Views."""

import itertools
import math

import numpy as np
import torch

from diffattn.processors.inpainting.brush import InContextBrush
from diffattn.processors.layout.regions import Regions
from diffattn.processors.layout.social_director import SocialDirector
from diffattn.processors.layout.views import Views
from diffattn.processors.scaling.head_scale import HeadScale
from tests import naive, tiny
from tests.trials import WITH_ITSELF, WITH_TEXT, Trial

LEFT, RIGHT, TOP = (0, 0, 0.6, 1), (0.45, 0.2, 1, 1), (0, 0, 1, 0.5)
CORNER, AS_MASK = (0, 0, 0.5, 0.25), np.arange(8).reshape(4, 2) == 0


def share(box, grid, end=None):
    """Of each token, in a box that may glide to another."""
    frames, height, width = grid
    shares = []
    for t, y, x in itertools.product(*map(range, grid)):
        time = t / max(frames - 1, 1)
        x0, y0, x1, y1 = (a + time * (b - a) for a, b in zip(box, end or box, strict=True))
        wide, high = (
            min(x1 * width, x + 1) - max(x0 * width, x),
            min(y1 * height, y + 1) - max(y0 * height, y),
        )
        shares.append(max(wide, 0) * max(high, 0))
    return torch.tensor(shares, dtype=torch.float64).round(decimals=9)


def weigh(at, logits, weights, heads=slice(None)):
    """`weights` has a row over the picture's queries for some keys."""
    for key, weight in weights.items() if at.part == "+" else ():
        logits[heads, at.picture, key] += weight.log()
    return logits


class InRegions(naive.Hooks):
    def __init__(self, outside, heads=slice(None)):
        self.outside, self.heads = outside, heads

    def bias(self, at, logits):
        moved = TOP if at.grid[0] > 1 else None
        inside = dict.fromkeys(at.keys_of("spotted cow"), share(LEFT, at.grid, moved))
        inside |= dict.fromkeys(at.keys_of("brown horse"), share(RIGHT, at.grid))
        for key in at.keys_of("horse"):
            inside[key] = inside[key].maximum(share(CORNER, at.grid))
        weights = {key: 3 * each + self.outside * (1 - each) for key, each in inside.items()}
        return weigh(at, logits, weights, self.heads)


def regions(case, **settings):
    cow = {0: LEFT, 1: TOP} if case.grid[0] > 1 else LEFT
    places = {"spotted cow": cow, "brown horse": RIGHT, "horse": AS_MASK}
    return Regions(places, **{"strength": 3, **settings})


class Directed(naive.Hooks):
    """The cow is "spotted", which counts as a direction, in the first of three frames alone."""

    FIRST, SECOND, END = (0, 0, 0.4, 0.7), (0.2, 0.3, 0.6, 1), (0.6, 0.3, 1, 1)

    def bias(self, at, logits):
        cow, horse = share(self.FIRST, at.grid) >= 0.5, share(self.SECOND, at.grid, self.END) >= 0.5
        is_early = torch.arange(len(cow)) < len(cow) // 3
        allowed = {"cow": cow, "horse": horse, "spotted": 4 * (cow & is_early), "brown": horse}
        weights = {
            key: torch.where(cow | horse, weight.double(), 0.5)
            for word, weight in allowed.items()
            for key in at.keys_of(word)
        }
        return weigh(at, logits, weights)

    def processor(self, case):
        return SocialDirector(
            {"spotted cow": self.FIRST, "horse": {0: self.SECOND, 1: self.END}},
            [
                {"actor": "spotted cow", "action": "spotted", "when": (0.1, 0.2)},
                {"actor": "horse", "action": "brown"},
            ],
            strength=4,
            outside=0.5,
            directions=("spotted", "horse", "and"),
        )


class SecondHeadScaled(naive.Hooks):
    def __init__(self, factor, parts="+-"):
        self.factor, self.parts = factor, parts

    def output(self, at, out, p, v):
        out[1:2] *= self.factor if at.part in self.parts else 1
        return out


class Brushed(naive.Hooks):
    def output(self, at, out, p, v):
        if at.kind != "joint" or at.part != "+":
            return out
        on_top = share(TOP, at.grid) >= 0.5
        subject, scene = at.picture[on_top], at.picture[~on_top]
        if at.layer.startswith("transformer_blocks"):
            for keys, alpha in ((at.text, 0.3), (subject, 0.8)):
                out[:, scene] += alpha * p[:, scene][..., keys] @ v[:, keys]
        g = p[:, scene][..., at.text].sum((1, 2))
        return out * (1 + 0.2 * (g - g.min()) / (g.max() - g.min()))[:, None, None]


def position_maps(case):
    """Three views of 2 × 2 pixels to a token, with a black corner that cuts through tokens."""
    size = (3, 2 * case.grid[1], 2 * case.grid[2], 3)
    maps = np.random.default_rng(0).integers(1, 255, size, np.uint8)
    for view, each in enumerate(maps):
        each[: 4 + view, : 5 + 2 * view] = 0
    return maps


class AcrossViews(naive.Hooks):
    def extra(self, at, q):
        if at.kind == "cross":
            return None
        maps, (_, height, width) = torch.from_numpy(position_maps(at.case)) / 255.0, at.grid
        pixels = maps.double().unflatten(2, (width, -1)).unflatten(1, (height, -1))
        counts = (pixels[..., :1] > 0).sum((2, 4))
        places = (pixels.sum((2, 4)) / counts).flatten(1, 2)  # NaN on the background
        logits, values = [], []
        for view in {0, 1, 2} - {at.output}:
            _, k, v = (x[:, at.picture] for x in at.rows[at.part, view])
            distances = (places[at.output][:, None] - places[view]).square().sum(-1)
            bias = torch.full((q.shape[1], k.shape[1]), -math.inf, dtype=torch.float64)
            bias[at.picture] = (math.log(5) - distances / (2 * 0.2**2)).nan_to_num(-math.inf)
            logits.append(at.scale * q @ k.mT + bias)
            values.append(v)
        return torch.cat(logits, -1), torch.cat(values, 1)


def check_views(name):
    from tests.checks import check

    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    several = {"prompt": [tiny.PROMPT] * 3} if case.streams else {"batch_size": 3}
    stack = naive.Stack(hooks=(AcrossViews(),))
    check((case, pipe), [views(case)], stack, num_inference_steps=2, **several)


def views(case):
    return Views(list(position_maps(case)), radius=0.2, strength=5)


def refused_on_video(name):
    return "needs" if tiny.CASES[name].grid[0] > 1 else None


def refused_unless_joint_and_still(name):
    is_joint = any(kind == "joint" for _, kind in tiny.CASES[name].kinds)
    return refused_on_video(name) if is_joint else "needs joint attention"


TRIALS = {
    "Regions": Trial(
        WITH_TEXT,
        regions,
        {"hooks": [InRegions(0)]},
        lambda case: regions(case, strength=1, outside=1),
        stacked_on=("sd", "flux", "wan"),
    ),
    "Regions soft": Trial(
        WITH_TEXT,
        lambda case: regions(case, outside=0.3, heads=1),
        {"hooks": [InRegions(0.3, heads=1)]},
        cases=("sd3", "flux kontext"),
    ),
    "SocialDirector": Trial(
        WITH_TEXT,
        Directed().processor,
        {"hooks": [Directed()]},
        needs_video=True,
        stacked_on=("cogvideox",),
    ),
    "HeadScale": Trial(
        WITH_TEXT | WITH_ITSELF,
        lambda case: HeadScale(0, heads=1),
        {"hooks": [SecondHeadScaled(0)]},
        lambda _: HeadScale(1),
        stacked_on=("sd3",),
    ),
    "HeadScale negative": Trial(
        WITH_ITSELF,
        lambda _: HeadScale(2, heads=1, branch="negative"),
        {"hooks": [SecondHeadScaled(2, "-")]},
        cases=("sd", "flux"),
    ),
    "InContextBrush": Trial(
        {"joint"},
        lambda _: InContextBrush(strength=0.8),
        {"hooks": [Brushed()]},
        lambda _: InContextBrush(strength=0, text_strength=0, head_strength=0),
        refused=refused_unless_joint_and_still,
        cases=(*tiny.FIRST_OF_EACH_FAMILY, "flux fill"),
        stacked_on=("flux fill",),
        stacked_with=("Reweight", "DeLeak", "EntropyScale", "BlockSparse", "Maps"),
    ),
    "Views": Trial(
        WITH_ITSELF,
        views,
        {"hooks": [AcrossViews()]},
        refused=refused_on_video,
        check=check_views,
        arguments={"num_images_per_prompt": 3},
        stacked_on=("sd3",),
        stacked_with=("Reweight", "Piecewise", "Maps"),
    ),
}
