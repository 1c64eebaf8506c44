"""Per-layer tensors in a safetensors file, and the base class of the methods that learn them."""

import json
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import PrivateAttr
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call, Sparse, SparseCall, State

VERSION = 1
METADATA_KEY = "diffattn"
Shapes = dict[str, tuple[int, ...]]


class LayerTensors:
    """Holds named tensors for each layer. In the file their keys are LAYER/NAME."""

    def __init__(self, method: str, source: str = "") -> None:
        self.method, self.source = method, source
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)

    @classmethod
    def read(cls, path: Path, method: str) -> "LayerTensors":
        """Read the file, and raise unless diffattn made it for this method."""
        stored = cls(method, str(path))
        try:
            with safe_open(path.expanduser(), "pt") as file:
                header = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
                if not isinstance(header, dict) or header.get("method") != method:
                    raise ValueError(f"diffattn did not make it for {method}")
                if header.get("version") != VERSION:
                    raise ValueError(f"its version is {header.get('version')!r}. Upgrade diffattn")
                for key in file.keys():  # noqa: SIM118  (it cannot be iterated)
                    layer, _, name = key.rpartition("/")
                    stored.layers[layer][name] = file.get_tensor(key).float()
        except (OSError, ValueError, SafetensorError) as error:
            raise SettingError(f"Cannot read {path}: {error}.") from None
        return stored

    def write(self, path: Path, **notes: Any) -> None:
        """Save the tensors, with the method's name and any `notes` in the file's header."""
        tensors = {
            f"{layer}/{name}": tensor.detach().cpu().contiguous()
            for layer, named in self.layers.items()
            for name, tensor in named.items()
        }
        header = {"version": VERSION, "method": self.method, **notes}
        # Only their owner can read the files of `save_file`.
        Path(path).write_bytes(save(tensors, {METADATA_KEY: json.dumps(header)}))

    def get(self, call: Call, shapes: Shapes) -> dict[str, Tensor]:
        """Return the layer's tensors on its device. Check their `shapes`, where -1 fits any."""
        found = self.layers[call.layer.name]
        for name, shape in shapes.items():
            have = found.get(name, torch.empty(())).shape
            if len(have) != len(shape) or any(
                n not in (m, -1) or not m for m, n in zip(have, shape, strict=True)
            ):
                raise SettingError(
                    f"{self.source} holds nothing that fits {call.layer.name}. It was made for "
                    "another model or other layers: make it anew, with the settings that you use."
                )
            found[name] = found[name].to(call.attention.q.device)
        return found


class Learned(Sparse):
    checkpoint: Path | None = None
    """A file of its learned parts, from `diffattn distil`."""

    _in_training: Callable[[Call, Shapes], dict[str, Tensor]] | None = PrivateAttr(default=None)

    is_general = False

    def start(self) -> State:
        name = type(self).__name__
        if self._in_training is not None:
            return State(tensors_of=self._in_training)
        if self.checkpoint is None:
            raise SettingError(
                f"{name} does not work untrained. Run `diffattn distil PROMPT --model M --use "
                f"{name.lower()} --out FILE`, and pass checkpoint=FILE. To train it in your own "
                "loop, attach the `method` of a diffattn.Trainable.",
                field=f"{name}.checkpoint",
            )
        return State(tensors_of=LayerTensors.read(self.checkpoint, name).get)

    def sparse_call(self, call: Call, feature: str = "") -> SparseCall | None:
        sparse = super().sparse_call(call, feature)
        # Dense attention would train nothing, so training takes the torch backend if it must.
        return replace(sparse, failure=None) if sparse and self._in_training else sparse

    @abstractmethod
    def shapes(self, heads: int, dim: int) -> Shapes:
        """Return the name and shape of each tensor that one layer learns."""

    @abstractmethod
    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a learned tensor's value before training."""

    def _learned(self, call: Call) -> dict[str, Tensor]:
        shapes = self.shapes(call.head_count, call.attention.q.shape[3])
        return call.state["tensors_of"](call, shapes)
