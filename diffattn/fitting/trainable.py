"""The learned tensors of a sparse method as ordinary parameters, for a training loop."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffattn.core.attach import attach
from diffattn.errors import SettingError
from diffattn.extend import Call
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of
from diffattn.processors.sparse.learned import LayerTensors, Learned, Shapes

_OTHER_MODEL = "The checkpoint to go on from is for another model. Drop it."


class Trainable(nn.Module):
    """Holds what a method such as SLA learns as parameters. Attach `.method` to train them.

    `target` is a denoiser or a pipeline. `forward` must run the denoiser at the largest size that
    training will use. It is called once, without gradients, and each layer that runs sparsely then
    gets float32 parameters. They start from `method.checkpoint` if that is set.
    """

    def __init__(self, method: Learned, target: Any, forward: Callable[[], object]) -> None:
        super().__init__()
        name = type(method).__name__
        if not isinstance(method, Learned):
            raise SettingError(f"{name} learns nothing. Attach it as it is.", field=name)
        denoisers = {"": target} if isinstance(target, nn.Module) else denoisers_of(target)
        several = denoisers.items() if len(denoisers) > 1 else ()
        self._prefixes = {each: f"{key}." for key, model in several for each in model.modules()}
        self.layers = nn.ModuleDict()  # by layer name, with "/" for the dots that torch forbids
        self.method, finder = changed(method), changed(method, warmup_steps=0, during=(0, 1))
        earlier = LayerTensors.read(method.checkpoint, name).layers if method.checkpoint else {}
        used: set[str] = set()

        @torch.inference_mode(False)
        def create(call: Call, shapes: Shapes) -> dict[str, Tensor]:
            if (layer := self._name_of(call)) not in used:
                used.add(layer)
                start = earlier.get(layer) or {n: method.initial(n, s) for n, s in shapes.items()}
                if {n: x.shape for n, x in start.items()} != shapes:
                    raise SettingError(_OTHER_MODEL, field=f"{name}.checkpoint")
                created = nn.ParameterDict(start).to(call.attention.q.device)
                self.layers[layer.replace(".", "/")] = created
            return self._tensors(call, shapes)

        finder._in_training, self.method._in_training = create, self._tensors
        with contextlib.ExitStack() as undo, torch.no_grad():
            for model in denoisers.values():
                undo.enter_context(attach(model, finder))
            forward()
        if not used:
            raise SettingError(
                f"{name} stayed dense in every layer, so there is nothing to learn. Lower "
                "min_tokens or warmup_layers, or use a larger size.",
                field=name,
            )
        if method.checkpoint and used.isdisjoint(earlier):
            raise SettingError(_OTHER_MODEL, field=f"{name}.checkpoint")

    def write(self, path: Path | str, **notes: Any) -> None:
        """Save the parameters as a file for `checkpoint=`, with any `notes` in its header."""
        stored = LayerTensors(type(self.method).__name__)
        for key, layer in self.layers.items():
            stored.layers[key.replace("/", ".")] = dict(layer.named_parameters())
        stored.write(Path(path), **notes)

    def _name_of(self, call: Call) -> str:
        return self._prefixes.get(call.layer.module, "") + call.layer.path

    def _tensors(self, call: Call, shapes: Shapes) -> dict[str, Tensor]:
        """Return the parameters of the call's layer, in float32 on its device."""
        key, name = self._name_of(call).replace(".", "/"), type(self.method).__name__
        layer: Any = self.layers[key] if key in self.layers else {}  # noqa: SIM401  (it has no get)
        if {n: x.shape for n, x in layer.items()} != shapes:
            raise SettingError(
                f"{name} has no parameters that fit {call.layer.name}. Make the Trainable with "
                "this model, and with a forward pass at the largest size that you use.",
                field=name,
            )
        return {n: x.to(call.attention.q.device, torch.float32) for n, x in layer.items()}
