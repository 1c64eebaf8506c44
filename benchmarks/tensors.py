"""Real q, k and v. Gaussian noise says nothing about approximation error."""

from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import DEVICE, DTYPE


class Sample(NamedTuple):
    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    grid: tuple[int, ...]
    text: slice | None = None

    def on_device(self) -> "Sample":
        """Return it on the benchmark's device and in its dtype."""
        q, k, v = (x.to(DEVICE, DTYPE) for x in self[1:4])
        return self._replace(q=q, k=k, v=v)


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


def demo(model: str, split: str) -> list[Sample]:
    """From the longest self-attention layers of a bundled model, at three steps of a generation."""
    import diffattn
    from diffattn.extend import Processor

    samples = []

    class Capture(Processor):
        def edits(self, call: Any) -> tuple[()]:
            if call.layer.kind != "cross" and call.step in [call.steps * n // 5 for n in (1, 3, 4)]:
                a, name = call.attention, f"step {call.step}, {call.layer.name}"
                text = call.text if call.layer.kind == "joint" else None
                samples.append(Sample(name, a.q[-1:], a.k[-1:], a.v[-1:], call.geometry.grid, text))
            return ()

    prompt, seed = {
        "tune": ("a green cross{} and a red square{}", 1),
        "report": ("a yellow circle{} and a blue cross{}", 2),
    }[split]
    motions = (" moving up", " moving left") if "video" in model else ("", "")
    pipe = diffattn.load(f"demo:{model}", "cpu")
    pipe.set_progress_bar_config(disable=True)
    with diffattn.attach(pipe, Capture()):
        pipe(prompt.format(*motions), generator=torch.Generator().manual_seed(seed))
    return [s for s in samples if s.q.shape[2] == max(each.q.shape[2] for each in samples)]
