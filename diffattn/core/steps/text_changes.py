"""Markup that changes the denoiser's text itself: schedules, and weights on embeddings."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from diffattn.errors import PromptError
from diffattn.extend import Batch, Geometry, Row
from diffattn.extend.forward_passes import rows_of_arguments
from diffattn.families.base import Family
from diffattn.families.streams import Arguments, Branch
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.weighting import weighted


class TextChanges:
    """Replaces the denoiser's text in each step, for prompt schedules and embedding weights."""

    def __init__(self, prompts: Prompts, family: Family) -> None:
        if family.is_guess:
            raise PromptError(
                "Schedules and weights on embeddings change the denoiser's text, which diffattn "
                'cannot do in this model. Write one prompt, with weighting="attention". '
                f"{family.limits}",
                field="prompt",
            )
        self._prompts, self._family = prompts, family
        self._encoded: dict[object, tuple[Arguments, Batch]] = {}
        self._empty = functools.cache(lambda: family.embeddings(prompts.others([""]).encoded())[0])

    @staticmethod
    def are_in(prompts: Prompts) -> bool:
        """Return whether any prompt changes between steps, or has weights on its embeddings."""
        given = [each for texts in prompts.given.values() for each in texts]
        return any(x.at or x.weights_embeddings for x in given)

    def apply(
        self, inputs: Arguments, batch: Batch, geometry: Geometry, step: int, steps: int
    ) -> tuple[Arguments, Batch]:
        """Return the inputs and Batch with this step's scheduled prompts and weights applied."""
        family, now = self._family, self._prompts.at(step, steps)
        inputs = family.uncached(inputs)
        if now.texts() != self._prompts.texts():
            # The same batch each time, since processors keep things by it.
            if (key := (now.texts(), batch)) not in self._encoded:
                self._encoded[key] = self._encode(now, inputs, batch, geometry)
            text, batch = self._encoded[key]
            inputs = {**inputs, **family.with_text(inputs, text)}
        if not any(x.weights_embeddings for texts in now.given.values() for x in texts):
            return inputs, batch
        assert batch.prompts is not None
        z = family.embeddings(inputs)
        rows = [
            weighted(each, batch.prompts.tokenized(row.branch, row.prompt), self._empty)
            for each, row in zip(z, batch.rows, strict=True)
        ]
        return {**inputs, **family.with_embeddings(inputs, torch.stack(rows))}, batch

    def _encode(
        self, now: Prompts, inputs: Arguments, batch: Batch, geometry: Geometry
    ) -> tuple[Arguments, Batch]:
        family, rows = self._family, batch.rows

        def encoded_as(row: Row) -> Branch:
            return row.branch if family.encoded_negative else "positive"

        parts = []
        for branch, group in itertools.groupby(rows, encoded_as):
            own = [now.prompt(row.branch, row.prompt).text for row in group]
            texts = list(dict.fromkeys(own))
            encoded = now.encoded(texts, branch)
            parts.append(rows_of_arguments(family, encoded, len(texts), [*map(texts.index, own)]))
        text = dict(parts[0])
        if len(parts) > 1:
            text = {name: torch.cat([each[name] for each in parts]) for name in text}
        self._keep_empty_rows(text, inputs, rows)
        changed = {**inputs, **family.with_text(inputs, text)}
        length = family.text_length(changed)
        tokens = family.own_tokens(changed, geometry.config, now.request)
        return text, replace(
            batch, text_length=length, prompts=now, chosen=tuple(rows), tokens=tokens
        )

    def _keep_empty_rows(
        self, text: dict[str, Tensor], inputs: Arguments, rows: Sequence[Row]
    ) -> None:
        """Overwrite the rows of `text` whose prompt is empty with the pipeline's own from `inputs`.

        `text` holds newly encoded denoiser inputs by name, and is changed in place.
        """
        prompts = [self._prompts.prompt(row.branch, row.prompt) for row in rows]
        empty = [n for n, each in enumerate(prompts) if not (each.text or each.at)]
        known = {**inputs, **(inputs.get("added_cond_kwargs") or {})}
        for name, new in text.items():
            old = known.get(name)
            is_alike = (
                isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
            )
            if is_alike and name not in self._family.shared_inputs:
                own = (slice(None), empty) if name in self._family.layered_inputs else (empty,)
                new[own] = known[name][own].to(new)
