"""New input embeddings for some words, which leave the text encoders' weights alone."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.extend import Evaluation
from diffattn.prompts.tokens import prepared
from diffattn.prompts.words import Marked, occurrences


class _Entries(NamedTuple):
    tables: list[Any]  # an encoder's embedding module, and any that are tied to it
    ids: Tensor
    offsets: Tensor  # (ids, channels), relative to the root mean square of each embedding


class Vocabulary:
    """The tokens of these words, wherever they occur in the call's first and last prompt."""

    def __init__(self, now: Evaluation, words: Sequence[str]) -> None:
        prompts = now.batch.prompts
        assert prompts is not None
        self._texts = [prompts.given["prompt"][n].changed(spans=()) for n in (0, -1)]
        self._entries = []
        for stream in (each for segment in prompts.segments for each in segment):
            if stream.encoder in prompts.encoders():
                text = prepared(self._texts[0].text, stream, now.request, "positive")
                ids = _ids(getattr(now.pipe, stream.tokenizer), text, words)
                tables = _tables(getattr(now.pipe, stream.encoder))
                offsets = now.latents.new_zeros(len(ids), tables[0].embedding_dim).requires_grad_()
                self._entries.append(_Entries(tables, offsets.new_tensor(ids).long(), offsets))
        self.offsets = [each.offsets for each in self._entries]
        self._stock = now.encode(self._texts).embeddings.float()

    def change(self, now: Evaluation) -> Tensor:
        """What the offsets add to the two encoded prompts: (2, tokens, channels)."""
        with contextlib.ExitStack() as hooks:
            for each in self._entries:
                hook = functools.partial(_with_offsets, each)
                for table in each.tables:
                    hooks.enter_context(table.register_forward_hook(hook))
            return now.encode(self._texts).embeddings.float() - self._stock

    def backward(self, now: Evaluation, gradient: Tensor) -> None:
        """From a gradient by `change` to those of the offsets.

        It encodes anew, since offloading takes the encoders away while the denoiser runs.
        """
        with torch.enable_grad():
            gradients = now.gradient((self.change(now) * gradient).sum(), *self.offsets)
        for offsets, each in zip(self.offsets, gradients, strict=True):
            offsets.grad = each


def _tables(encoder: Any) -> list[Any]:
    """By their shape, since offloading unties their weights."""
    main = encoder.get_input_embeddings()
    same = (each for each in encoder.modules() if isinstance(each, torch.nn.Embedding))
    return [each for each in same if each.weight.shape == main.weight.shape]


def _ids(tokenizer: Any, text: str, words: Sequence[str]) -> list[int]:
    encoded = getattr(tokenizer, "tokenizer", tokenizer)(text, return_offsets_mapping=True)
    places = [place for word in words for place in occurrences(word, Marked(text))]
    tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return sorted({n for n, (a, b) in tokens for p in places if a < p.stop and p.start < b})


def _with_offsets(entries: _Entries, table: Any, args: tuple[Tensor], out: Tensor) -> Tensor:
    is_entry = (args[0][..., None].to(entries.ids) == entries.ids).float()
    size = out.float().square().mean(-1, keepdim=True).sqrt()
    return out + (size * (is_entry @ entries.offsets).to(size)).to(out)
