"""What the methods with learned parts share."""

from pathlib import Path

from pydantic import PrivateAttr
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call, Sparse, State
from diffattn.processors.sparse.stored import Stored


class Learned(Sparse):
    checkpoint: Path | None = None
    """A file of its learned parts, from `diffattn distil`."""

    _in_training: Stored | None = PrivateAttr(default=None)

    def start(self) -> State:
        name = type(self).__name__
        if self._in_training is not None:
            return State({"stored": self._in_training})
        if self.checkpoint is None:
            raise SettingError(
                f"{name} does not work untrained. Run `diffattn distil PROMPT --model M --use "
                f"{name.lower()} --out FILE`, and pass checkpoint=FILE."
            )
        return State({"stored": Stored.read(self.checkpoint, name)})

    def shapes(self, heads: int, dim: int) -> dict[str, tuple[int, ...]]:
        """Of one layer's learned tensors."""
        raise NotImplementedError

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A learned tensor's value before training."""
        raise NotImplementedError

    def _learned(self, call: Call) -> dict[str, Tensor]:
        shapes = self.shapes(call.head_count, call.attention.q.shape[3])
        return call.state.kept["stored"].get(call, shapes)
