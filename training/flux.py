"""`demo:flux`: a FLUX pipeline on textured pictures, trained on the states of its own sampling.

The best denoiser of these pictures can be computed for any input. So the model is corrected where
its own mistakes lead it, as in DAgger (Ross et al., 2011), and not only on noised true pictures.
"""

import functools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline
from torch import Tensor

from training import flux_model, parts, scenes, stills, textured
from training.course import Batch, Course, dimmed
from training.sampled import patches
from training.scenes import STILLS, Item

SAMPLINGS = 48  # that are under way at a time
SHIFT = 1.8
TRUST = 3  # noisy views that the model's own guess counts as, late in sampling
GAIN = 1.4  # on that guess, since a faint one would resemble the smallest objects most


@dataclass
class State:
    """Holds a picture on its way from noise, at time 1, to these objects, at time 0."""

    items: list[Item]
    prompt: str
    picture: Tensor
    time: float
    stride: float = 0  # of time, in each step of sampling

    @property
    def sigma(self) -> float:
        return SHIFT * self.time / (1 + (SHIFT - 1) * self.time)

    def advance(self, velocity: Tensor) -> None:
        before = self.sigma
        self.time -= self.stride
        self.picture = self.picture + (self.sigma - before) * velocity


def _noise() -> Tensor:
    return torch.randn(1, 3, STILLS.size, STILLS.size)


def _started(rng: random.Random) -> State:
    items = scenes.random_items(STILLS, rng)
    prompt = stills.with_unknown_thing(scenes.describe(items), rng)
    return State(items, prompt, _noise(), 0.999, rng.uniform(0.05, 0.12))


def _noised(rng: random.Random) -> State:
    items, prompt, scene = stills.random_example(rng)
    prompt = stills.with_unknown_thing(prompt, rng)
    clean = stills.render(scene, textured.random_ground(STILLS))
    state = State(items, prompt, clean, rng.uniform(0.03, 0.999))
    state.picture = clean.lerp(_noise(), state.sigma)
    return state


def draw_batch(
    samplings: list[State], pipe: FluxPipeline, rng: random.Random, size: int, sampled: float
) -> Batch:
    """Take a share `sampled` of the states from the samplings, and restart those that ended."""
    samplings[:] = [state for state in samplings if state.time > 0.04]
    samplings += [_started(rng) for _ in range(SAMPLINGS - len(samplings))]
    states = rng.sample(samplings, round(sampled * size))
    states += [_noised(rng) for _ in range(size - len(states))]
    prompts = [state.prompt for state in states]
    text, pooled, _ = pipe.encode_prompt(prompts, max_sequence_length=parts.TEXT_LENGTH)
    inputs = {
        "hidden_states": patches(torch.stack([state.picture for state in states]), 2),
        "encoder_hidden_states": text,
        "pooled_projections": pooled,
        "timestep": torch.tensor([state.sigma for state in states]),
    }
    return Batch(inputs, states)


def _linear_probe(features: Tensor, target: Tensor) -> Tensor:
    """Return the best linear prediction of the target from the features, over this batch."""
    x = F.pad(F.layer_norm(features, features.shape[-1:]), (0, 1), value=1).flatten(0, 1)
    with torch.no_grad():
        gram = x.T @ x + 0.003 * len(x) * torch.eye(x.shape[1])
        weights = torch.linalg.solve(gram, x.T @ target.flatten(0, 1))
    return (x @ weights).view_as(target)


def _targets(state: State, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the velocity and the layout to learn, given the velocity that the model predicted.

    Late in sampling, the target leans to the arrangement nearest to the model's own guess. Else the
    model averages arrangements that it cannot tell apart, and the average is a malformed object.
    """
    sigma = state.sigma
    trust = TRUST * min(1, max(0, (0.85 - sigma) / 0.25))
    seen, guess = state.picture / (1 - sigma), GAIN * (state.picture - sigma * predicted)
    clean, layout = stills.denoised(state.items, seen, sigma / (1 - sigma), guess, trust)
    return (state.picture - clean) / sigma, layout


def loss(prediction: tuple[Tensor, Tensor], states: list[State]) -> Tensor:
    """Return the error of a prediction, and take each sampling one step further with it.

    As in REPA (Yu et al., 2025), an inner block is asked for what the model needs: the layout.
    """
    velocity, features = prediction
    pictures = F.pixel_shuffle(velocity.detach().mT.unflatten(2, (flux_model.SIDE, -1)), 2)
    targets, layouts = zip(*map(_targets, states, pictures), strict=True)
    # Near the end a slight flaw asks for a huge velocity, which would rule the batch.
    weights = torch.tensor([min(1, state.sigma / 0.4) for state in states])
    difference = dimmed(velocity - patches(torch.stack(targets), 2))
    errors = difference.square().mean((1, 2, 3)) * weights**2
    layout = torch.stack(layouts)
    misread = (_linear_probe(features, layout) - layout).square().mean((1, 2))
    for state, picture in zip(states, pictures, strict=True):
        state.advance(picture)
    return (errors + 0.05 * misread + 0.002).sqrt().mean()


COURSE = Course(
    flux_model.untrained_pipeline,
    functools.partial(draw_batch, []),
    steps=12_500,
    batch_size=12,
    call_defaults={
        "num_inference_steps": 20,
        "width": STILLS.size,
        "height": STILLS.size,
        "max_sequence_length": parts.TEXT_LENGTH,
    },
    predict=flux_model.forward,
    loss=loss,
    curriculum=lambda progress: {"sampled": min(2 / 3, 6 * progress)},
)
