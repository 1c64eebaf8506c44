"""PAIntA and RASG."""

import contextlib
import inspect
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import diffattn
from diffattn.processors.inpainting.painta import PAIntA
from diffattn.processors.inpainting.rasg import RASG
from tests import naive, tiny
from tests.checks import distance
from tests.trials import QUICK, WITH_TEXT, Trial

HOLE, WORD = (0, 0, 0.45, 1), "spotted cow"


def hole_on(grid):
    """The columns that are at least half inside."""
    return (torch.arange(grid[2]) + 0.5 <= HOLE[2] * grid[2]).expand(grid).flatten()


def block_of(at):
    return at.layer.rpartition(".")[0]


class Matching(naive.Hooks):
    """Reads c in the first step of a run without edits."""

    def __init__(self):
        self.c = {}

    def output(self, at, out, p, v):
        if (at.step, at.part) == (0, "+") and at.kind != "self":
            a = p[:, at.picture][..., at.keys_of(WORD)].sum(-1).mean(0).view(at.grid)
            weights = [math.exp(-x * x) / (1 + 2 / math.e) for x in (-1, 0, 1)]
            padded, (_, height, width) = F.pad(a, (1, 1, 1, 1)), at.grid
            a = sum(
                weights[y] * weights[x] * padded[:, y : y + height, x : x + width]
                for y in range(3)
                for x in range(3)
            ).flatten()
            median = a.sort().values[(len(a) - 1) // 2]
            self.c[block_of(at), at.output] = ((a - median) / a.max()).clamp(0, 1)
        return out


class Introverted(naive.Hooks):
    def __init__(self, c):
        self.c = c

    def logits(self, at, logits):
        if at.step == 0 and at.kind != "cross" and (block_of(at), at.output) in self.c:
            hole, c = hole_on(at.grid), self.c[block_of(at), at.output]
            logits[:, at.picture[hole][:, None], at.picture[~hole]] *= c[~hole]
        return logits


def check_painta(name, prompt=tiny.PROMPT):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    plain, _ = naive.run(case, pipe, naive.Stack(hooks=[first := Matching()]), prompt, **QUICK)
    expected, _ = naive.run(case, pipe, naive.Stack(hooks=[Introverted(first.c)]), prompt, **QUICK)
    with diffattn.attach(pipe, PAIntA(HOLE, words=WORD, layers="*")):
        actual = case.run(pipe, prompt, **QUICK)
    assert distance(actual, expected) < min(5e-5, distance(plain, expected) / 20)


class Scoring(naive.Hooks):
    """Keeps the words' logits, of the first step, on the coarsest grid."""

    def __init__(self, keys_of):
        self.seen, self.keys_of = defaultdict(lambda: defaultdict(list)), keys_of

    def logits(self, at, logits):
        if (at.step, at.part) == (0, "+") and at.kind != "self":
            of_words = logits[:, at.picture][..., self.keys_of(at)].mean(0)
            self.seen[at.grid][at.output].append(of_words)
        return logits

    def score(self):
        grid, total = min(self.seen), 0
        for layers in self.seen[grid].values():
            p, m = (torch.stack(layers).mean(0) - 1).sigmoid(), hole_on(grid)[:, None].double()
            total = total + (m * p.log() + (1 - m) * (1 - p).log()).mean(0).sum()
        return total


@contextlib.contextmanager
def watching(pipe, scoring=None):
    """The latents of each evaluation. With `scoring`, also its gradients in the first step."""
    seen, gradients, model = [], [], tiny.denoiser(pipe)
    name = next(iter(inspect.signature(model.forward).parameters))

    def before(_, args, kwargs):
        latents = args[0] if args else kwargs[name]
        seen.append(torch.stack(list(latents)).requires_grad_(bool(scoring and not gradients)))
        torch.set_grad_enabled(seen[-1].requires_grad)
        latents = list(seen[-1]) if isinstance(latents, list) else seen[-1]
        return ((latents, *args[1:]), kwargs) if args else (args, {**kwargs, name: latents})

    def after(_, args, output):
        if torch.is_grad_enabled():
            gradients.extend(torch.autograd.grad(scoring.score(), seen[-1]))
        torch.set_grad_enabled(False)
        return tree_map_only(torch.Tensor, torch.detach, output)

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after),
    ):
        yield seen, gradients


def levels(scheduler):
    """α and σ of the two steps, as the denoiser is given the latents."""
    if type(scheduler).__name__.endswith("DDIMScheduler"):
        kept = scheduler.alphas_cumprod[scheduler.timesteps].double()
        return kept.sqrt(), (1 - kept).sqrt()
    sigmas = scheduler.sigmas[:2].double()
    if type(scheduler).__name__.startswith("EDM"):
        scale = (sigmas**2 + scheduler.config.sigma_data**2).rsqrt()
        return scale, scale * sigmas
    return 1 - sigmas, sigmas


def check_rasg(name, prompt=tiny.PROMPT, keys_of=lambda at: at.keys_of(WORD), **settings):
    case, pipe, scoring = tiny.CASES[name], tiny.shared_pipe(name), Scoring(keys_of)
    with watching(pipe, scoring) as (plain, gradients):
        naive.run(case, pipe, naive.Stack(hooks=[scoring]), prompt, **QUICK)
    rasg = RASG(HOLE, **{"words": WORD, "strength": 0.6, "variance": "paper", **settings})
    with diffattn.attach(pipe, rasg), watching(pipe) as (guided, _):
        case.run(pipe, prompt, **QUICK)

    def positive(rows):
        return (
            rows.detach().double().chunk(len(case.evaluations[0]))[case.evaluations[0].index("+")]
        )

    (a_t, a_s), (s_t, s_s) = levels(pipe.scheduler)
    z_t, z_s, g = positive(plain[0]), positive(plain[-1]), positive(gradients[0])
    # A step of first order keeps x₀ and ε, so its two ends give them away.
    noise = (a_t * z_s - a_s * z_t) / (a_t * s_s - a_s * s_t)
    variance = s_s**2 / s_t**2 * (s_t**2 - a_t**2 * s_s**2 / a_s**2)
    if rasg.variance != "paper":
        now, then = pipe.scheduler.alphas[pipe.scheduler.timesteps].double()
        variance = (1 - then) / (1 - now) * (1 - now / then)
    r = 0.6 * variance.sqrt()
    g = torch.stack([each / each.std() for each in g])
    expected = ((s_s**2 - r**2).sqrt() - s_s) * noise + r * g
    assert distance(positive(guided[-1]) - z_s, expected) < 2e-3


TRIALS = {
    "PAIntA": Trial(
        WITH_TEXT,
        lambda _: PAIntA(HOLE),
        check=check_painta,
        refused=lambda name: "linear attention" if name == "sana" else None,
    ),
    "RASG": Trial(WITH_TEXT, lambda _: RASG(HOLE), check=check_rasg),
}
