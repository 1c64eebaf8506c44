"""Records and draws which block pairs got full attention in a sparse attention call."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffattn.kernels import operators

HEADS_SHOWN = 4
_SIDE = 360
_APPROXIMATE, _EXACT, _TEXT = (226, 232, 240), (79, 70, 229), (245, 158, 11)


class PatternRecorder(TorchFunctionMode):
    """Keeps the arguments of this thread's last sparse call, whichever processor made it."""

    def __init__(self) -> None:
        super().__init__()
        self._operator: Any = None
        self._arguments: tuple[Any, ...] = ()
        self.exact: Tensor | None = None  # bool (heads, query blocks, key blocks)
        self.text_blocks = (0, 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = torch.ops.diffattn
        if func in (ours.piecewise_attention.default, ours.masked_attention.default):
            self._operator, self._arguments = func, args
        return func(*args, **(kwargs or {}))

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        arguments, self._arguments = self._arguments, ()
        if not arguments or kind:
            return
        if self._operator is torch.ops.diffattn.masked_attention.default:
            mask = arguments[5]  # of the picture alone
        else:  # this operator does not return its choice, so make it again
            last_row: list[Any] = [x[-1:] if isinstance(x, Tensor) else x for x in arguments]
            mask = operators.PiecewiseArguments(*last_row).plan().exact
            self.text_blocks = tuple(arguments[6])
        self.exact = mask[-1, :HEADS_SHOWN].cpu()

    def picture(self) -> Image.Image | None:
        """Return an image of the block mask of the first heads, or None if nothing was sparse."""
        if self.exact is None:
            return None
        rows, columns = self.text_blocks
        colours = np.where(self.exact.numpy()[..., None], _EXACT, _APPROXIMATE).astype(np.uint8)
        colours[:, :rows] = colours[:, :, :columns] = _TEXT
        step = _SIDE + _SIDE // 12
        page = Image.new("RGBA", (step * (len(colours) - 1) + _SIDE, _SIDE))
        for head, pixels in enumerate(colours):
            tile = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX)
            page.paste(tile, (head * step, 0))
        return page
