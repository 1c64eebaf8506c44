"""Having a stock pipeline encode its prompts in chunks.

Its tokenizers give all chunks as one long row, and its CLIP encoders read that a chunk at a time.
Everything else stays the pipeline's own, such as `clip_skip`, LoRAs and textual inversion.
"""

import contextlib
import contextvars
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from diffattn.compat import uncompiled
from diffattn.families.base import Family
from diffattn.families.streams import Stream
from diffattn.hooks import after_forward, before_forward
from diffattn.prompts import chunks
from diffattn.prompts.words import Marked
from diffattn.protocols import Pipeline

_IS_CUTTING = contextvars.ContextVar("is_cutting", default=False)


@contextlib.contextmanager
def cutting(is_on: bool = True) -> Iterator[None]:
    """Within it long prompts are cut off and BREAK is a word, whoever attaches."""
    token = _IS_CUTTING.set(is_on or _IS_CUTTING.get())
    try:
        yield
    finally:
        _IS_CUTTING.reset(token)


def clip_streams(pipe: Pipeline, family: Family) -> list[Stream]:
    """The streams in which CLIP's tokens reach attention."""
    streams = (each for segment in family.text for each in segment if not family.is_guess)
    return list(dict.fromkeys(x for x in streams if _is_clip(getattr(pipe, x.encoder, None))))


def _is_clip(part: Any) -> bool:
    return any(cls.__name__.startswith("CLIPTextModel") for cls in type(uncompiled(part)).__mro__)


class Chunking:
    def __init__(self, pipe: Pipeline, family: Family, is_on: bool) -> None:
        self._pipe, self._is_on = pipe, is_on and not _IS_CUTTING.get()
        self.streams = clip_streams(pipe, family) if self._is_on else []

    def read(self, prompt: Marked) -> Marked:
        if at := prompt.at:
            prompt = prompt.changed(at=lambda step, steps: self.read(at(step, steps)))
        if not (self._is_on and chunks.BREAK.search(prompt.text)):
            return prompt
        if self.streams:
            return chunks.with_breaks(prompt)
        if any(map(_is_clip, vars(self._pipe).values())):  # it gives only a pooled vector
            return prompt.changed(text=chunks.BREAK.sub(" " * len("BREAK"), prompt.text))
        warnings.warn(
            "BREAK starts a new chunk for CLIP, and this model has none, so it reads it as a word.",
            stacklevel=2,
        )
        return prompt

    def install(self, undo: contextlib.ExitStack, least: Callable[[], int]) -> None:
        """Every prompt is filled up to `least()` chunks, so that all have the same length."""
        parts, least = vars(self._pipe), functools.cache(least)
        folded = set()
        for stream in self.streams:
            tokenizer, encoder = parts[stream.tokenizer], parts[stream.encoder]
            undo.callback(parts.update, {stream.tokenizer: tokenizer})
            parts[stream.tokenizer] = ChunkingTokenizer(tokenizer, least)
            if encoder not in folded:
                folded.add(encoder)
                folding = _Folding(tokenizer.model_max_length)
                undo.enter_context(before_forward(encoder, folding.fold))
                undo.enter_context(after_forward(encoder, folding.unfold))


class ChunkingTokenizer:
    """Where the stock one would cut a text off, this one adds chunks."""

    def __init__(self, stock: Any, least: Callable[[], int]) -> None:
        self.stock, self._least = stock, least

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def tokenize(self, text: str, **options: Any) -> list[str]:
        """Without the warning that a long text will fail."""
        return self.stock.tokenize(text, **{"verbose": False} | options)

    def __len__(self) -> int:
        return len(self.stock)

    def __call__(self, text: Any, **options: Any) -> Any:
        from transformers import BatchEncoding

        window, length = self.stock.model_max_length, options.get("max_length")
        if not (options.get("truncation") and length) or length % window:
            return self.stock(text, **{"verbose": False} | options)
        texts = [text] if isinstance(text, str) else text
        cut = [chunks.chunked(self.stock, each) for each in texts]
        count = max(self._least(), length // window, *map(len, cut))
        if count == 1:
            return self.stock(text, **options)
        rows = [self._row(each + [[]] * (count - len(each))) for each in cut]
        names = ["input_ids", "attention_mask"]
        names += ["offset_mapping"] if options.get("return_offsets_mapping") else []
        data: dict[str, Any] = {
            name: [[token[n] for token in row] for row in rows] for n, name in enumerate(names)
        }
        if isinstance(text, str) and not options.get("return_tensors"):
            data = {name: column[0] for name, column in data.items()}
        return BatchEncoding(data, tensor_type=options.get("return_tensors"))

    def _row(self, cut: list[list[chunks.Token]]) -> list[tuple[int, int, tuple[int, int]]]:
        """Each token's id, whether it is no padding, and its characters."""
        stock, row = self.stock, []
        for chunk in cut:
            row += [(stock.bos_token_id, 1, (0, 0))]
            row += [(token.id, 1, (token.start, token.stop)) for token in chunk]
            row += [(stock.eos_token_id, 1, (0, 0))]
            row += [(stock.pad_token_id, 0, (0, 0))] * (stock.model_max_length - 2 - len(chunk))
        return row


class _Folding(threading.local):
    """Chunks become rows of the encoder's batch, and are joined again afterwards."""

    def __init__(self, window: int) -> None:
        self._window, self._count = window, 1

    def fold(self, encoder: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        ids = args[0] if args else kwargs.get("input_ids")
        count, rest = (1, 0) if ids is None else divmod(ids.shape[-1], self._window)
        self._count = 1 if rest else count
        if self._count == 1:
            return None

        def folded(x: Any) -> Any:
            is_tokens = isinstance(x, Tensor) and x.shape == ids.shape
            return x.reshape(-1, self._window) if is_tokens else x

        return tuple(map(folded, args)), {name: folded(x) for name, x in kwargs.items()}

    def unfold(self, args: Any, kwargs: Any, output: Any) -> Any:
        if self._count == 1:
            return None
        if isinstance(output, tuple):
            return self._joined(output)
        return type(output)(**{name: self._joined(x) for name, x in output.items()})

    def _joined(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(self._joined, x))
        if x.ndim == 2:  # the pooled vector is the first chunk's
            return x[:: self._count]
        return x.unflatten(0, (-1, self._count)).flatten(1, 2) if x.ndim == 3 else x
