"""Finding the thresholds of BlockThreshold and TopTheta."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from pydantic import PrivateAttr
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call, Edit, Processor, State
from diffattn.extend.settings import changed
from diffattn.families.base import Kind
from diffattn.fitting import Sample
from diffattn.processors.sparse.learned import LayerTensors
from diffattn.processors.sparse.thresholds import Calibrated


class _ThresholdRecorder(Processor):
    method: Any
    density: float

    # By layer and step: one (heads,) for each row that was seen.
    _found: dict[str, dict[int, list[Tensor]]] = PrivateAttr(default_factory=dict)

    def layer_kinds(self) -> Sequence[Kind]:
        return self.method.layer_kinds()

    def start(self) -> State:
        return State()

    def edits(self, call: Call) -> Iterable[Edit]:
        if sparse := self.method.sparse_call(call, self.method.feature):
            q, k = (x[:, :, sparse.picture] for x in (call.attention.q, call.attention.k))
            by_step = self._found.setdefault(call.layer.name, {n: [] for n in range(call.steps)})
            by_step[call.step] += self.method.measure(sparse, q, k, self.density).cpu()
        return ()


def calibrate(samples: Iterable[Sample], method: Calibrated, density: float) -> LayerTensors:
    """Return the thresholds at which `method` keeps this density: (steps, heads) per layer."""
    if not 0 < density < 1:
        raise SettingError(f"The density must lie between 0 and 1, not {density}.")
    always = changed(method, warmup_steps=0, warmup_layers=0)
    recorder = _ThresholdRecorder(method=always, density=density, layers=method.layers)
    for sample in samples:
        sample([recorder])
    if not recorder._found:
        raise SettingError(
            f"No layer has min_tokens={method.min_tokens} picture tokens. Lower it, or use a "
            "larger size."
        )
    stored = LayerTensors(type(method).__name__)
    for layer, by_step in recorder._found.items():
        # One of two denoisers sees only some steps, and the others take the nearest of those.
        seen = [step for step, rows in by_step.items() if rows]
        nearest = (min(seen, key=lambda each: abs(each - step)) for step in by_step)
        table = torch.stack([torch.stack(by_step[step]).mean(0) for step in nearest])
        stored.layers[layer]["thresholds"] = table
    return stored
