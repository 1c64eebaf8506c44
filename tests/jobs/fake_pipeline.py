"""A pipeline that takes no time, for tests of everything around it."""

from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from diffattn.jobs import preparing


class FakePipeline:
    """Paints each picture in a colour drawn from its generator."""

    dtype, _execution_device, components, config = torch.float32, torch.device("cpu"), {}, {}

    def __init__(self):
        self.calls, self.loads = [], 0
        self.before_call = lambda prompts: None

    def __call__(self, prompt, generator, width=2, height=2, num_inference_steps=1):
        prompts, generators = (
            ([prompt], [generator]) if type(prompt) is str else (prompt, generator)
        )
        self.before_call(prompts)
        self.calls.append(prompts)
        colours = [torch.randint(256, (3,), generator=each).tolist() for each in generators]
        return SimpleNamespace(images=[Image.new("RGB", (width, height), (*c,)) for c in colours])

    def set_progress_bar_config(self, **_):
        pass

    def maybe_free_model_hooks(self):
        pass

    def made(self):
        return [prompt for call in self.calls for prompt in call]


@pytest.fixture(name="fake")
def fake_pipeline(monkeypatch):
    pipe = FakePipeline()

    def load(*_):
        pipe.loads += 1
        return pipe

    monkeypatch.setattr(preparing, "load_for", load)
    return pipe
