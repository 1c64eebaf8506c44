"""Numbers that a method keeps for each layer, in a versioned safetensors file."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call

VERSION = 1
METADATA_KEY = "diffattn"


class Stored:
    """Named tensors for each layer. The file names them LAYER/NAME."""

    def __init__(self, method: str, source: str = "") -> None:
        self.method, self.source = method, source
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)

    @classmethod
    def read(cls, path: Path, method: str) -> "Stored":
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
        tensors = {
            f"{layer}/{name}": tensor.detach().cpu().contiguous()
            for layer, named in self.layers.items()
            for name, tensor in named.items()
        }
        header = {"version": VERSION, "method": self.method, **notes}
        # Only their owner can read the files of `save_file`.
        Path(path).write_bytes(save(tensors, {METADATA_KEY: json.dumps(header)}))

    def get(self, call: Call, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The layer's tensors on its device, if they have these shapes. -1 allows any length."""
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
