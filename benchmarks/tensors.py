"""Real q, k and v. Gaussian noise says nothing about approximation error."""

from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    grid: tuple[int, ...]
    text: slice | None = None


# Photographs that ship with scikit-image, and layers of DINOv2. Settings are tuned on the first
# split alone, and figures are reported on the second.
SPLITS = {
    "tune": (("astronaut.png", "chelsea.png"), (1, 4, 7, 10)),
    "report": (("coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"), (2, 5, 8, 11)),
}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@torch.no_grad()
def dinov2(split: str) -> Iterator[Sample]:
    """From facebook/dinov2-small at 896 pixels: 6 heads of 64 on a grid of 64 × 64."""
    import numpy as np
    from PIL import Image
    from transformers import AutoModel

    photographs, layers = SPLITS[split]
    model = AutoModel.from_pretrained("facebook/dinov2-small", use_safetensors=True)
    for name in photographs:
        with (resources.files("skimage.data") / name).open("rb") as file:
            picture = Image.open(file).convert("RGB").resize((896, 896), Image.Resampling.BICUBIC)
        pixels = (np.asarray(picture) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        states = model(
            torch.tensor(pixels).float().permute(2, 0, 1)[None], output_hidden_states=True
        ).hidden_states
        for number in layers:
            layer = model.encoder.layer[number]
            patches = layer.norm1(states[number][:, 1:])  # without the class token
            projections = (layer.attention.q_proj, layer.attention.k_proj, layer.attention.v_proj)
            q, k, v = (
                each(patches).unflatten(-1, (-1, 64)).transpose(1, 2) for each in projections
            )
            yield Sample(f"{name}, layer {number}", q, k, v, (64, 64))


def demo(split: str) -> list[Sample]:
    """From every block of demo:dit, at three steps of one generation."""
    import diffattn
    from diffattn.core.vocabulary.processor import Processor

    samples = []

    class Capture(Processor):
        def edits(self, call: Any) -> tuple[()]:
            if call.step % 8 == 2:
                a, name = call.attention, f"step {call.step}, block {call.layer.block}"
                samples.append(Sample(name, a.q, a.k, a.v, call.geometry.grid, call.text))
            return ()

    prompt, seed = {
        "tune": ("a green cross and a red square", 1),
        "report": ("a yellow circle and a blue cross", 2),
    }[split]
    pipe = diffattn.load("demo:dit", "cpu")
    pipe.set_progress_bar_config(disable=True)
    with diffattn.attach(pipe, Capture()):
        pipe(prompt, generator=torch.Generator().manual_seed(seed))
    return samples
