"""Markup that changes the denoiser's text itself: schedules, and weights on embeddings."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from diffattn.errors import PromptError
from diffattn.extend import Batch, Row
from diffattn.extend.passes import rows_of_arguments
from diffattn.families.base import Family
from diffattn.families.streams import Arguments
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.weighting import weighted


class TextChanges:
    """Replaces the denoiser's text in each step, for prompt schedules and embedding weights."""

    def __init__(self, prompts: Prompts, family: Family) -> None:
        if not family.takes_step_hooks:
            raise PromptError(
                "Schedules and weights on embeddings change the denoiser's text, which diffattn "
                'cannot do in this model. Write one prompt, with weighting="attention".',
                field="prompt",
            )
        self._prompts, self._family = prompts, family
        self._encoded: dict[object, tuple[Arguments, Batch]] = {}
        self._empty = functools.cache(lambda: prompts.others([""]).encoded()[family.text_input][0])

    @staticmethod
    def are_in(prompts: Prompts) -> bool:
        """Return whether any of the prompts has a schedule or weights on its embeddings."""
        given = [each for texts in prompts.given.values() for each in texts]
        return any(x.at or x.weights_embeddings for x in given)

    def apply(
        self, inputs: Arguments, batch: Batch, step: int, steps: int
    ) -> tuple[Arguments, Batch]:
        """Return the denoiser's inputs and their batch, with the text of this step."""
        family, now = self._family, self._prompts.at(step, steps)
        if now.texts() != self._prompts.texts():
            # The same batch each time, since processors keep things by it.
            if (key := (now.texts(), batch)) not in self._encoded:
                self._encoded[key] = self._encode(now, inputs, batch)
            text, batch = self._encoded[key]
            inputs = {**inputs, **family.with_text(inputs, text)}
        assert batch.prompts is not None
        z = family.embeddings(inputs)
        rows = [
            weighted(each, batch.prompts.tokenized(row.branch, row.prompt), self._empty)
            for each, row in zip(z, batch.rows, strict=True)
        ]
        return {**inputs, **family.with_embeddings(inputs, torch.stack(rows))}, batch

    def _encode(self, now: Prompts, inputs: Arguments, batch: Batch) -> tuple[Arguments, Batch]:
        family, rows = self._family, batch.rows
        texts = list(dict.fromkeys(now.prompt(row.branch, row.prompt).text for row in rows))
        places = [texts.index(now.prompt(row.branch, row.prompt).text) for row in rows]
        text = dict(rows_of_arguments(family, now.encoded(texts), len(texts), places))
        self._keep_empty_rows(text, inputs, rows)
        length = family.text_length({**inputs, **family.with_text(inputs, text)})
        return text, replace(batch, text_length=length, prompts=now, chosen=tuple(rows))

    def _keep_empty_rows(
        self, text: dict[str, Tensor], inputs: Arguments, rows: Sequence[Row]
    ) -> None:
        """Keep what the pipeline gave for empty prompts: zeros, or a text of its own."""
        prompts = [self._prompts.prompt(row.branch, row.prompt) for row in rows]
        empty = [n for n, each in enumerate(prompts) if not (each.text or each.at)]
        known = {**inputs, **(inputs.get("added_cond_kwargs") or {})}
        for name, new in text.items():
            old = known.get(name)
            is_alike = (
                isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
            )
            if is_alike and name not in self._family.shared_inputs:
                new[empty] = known[name][empty].to(new)
