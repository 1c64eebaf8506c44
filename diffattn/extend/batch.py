"""Which prompt and guidance branch each row of the denoiser's batch belongs to."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.errors import ModelError, PromptError
from diffattn.extend.tensors import constant
from diffattn.families.base import Branch, Part
from diffattn.families.token_layout import Tokens
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.words import Target

PARTS: tuple[Part, ...] = ("positive", "negative", "perturbed")


class Row(NamedTuple):
    """Says which guidance branch, output and prompt one row of the batch belongs to."""

    part: Part
    output: int
    prompt: int

    @property
    def branch(self) -> Branch:
        return _branch(self.part)


def _branch(part: Part) -> Branch:
    return "negative" if part == "negative" else "positive"


def rows_of(sources: Sequence[tuple[Branch, int]]) -> tuple[tuple[Part, ...], tuple[Row, ...]]:
    """Return the batch's guidance branches in order, and a Row for each (branch, prompt index)."""
    parts = tuple(part for part, _ in itertools.groupby(branch for branch, _ in sources))
    outputs = len(sources) // len(parts)
    return parts, tuple(Row(part, n % outputs, prompt) for n, (part, prompt) in enumerate(sources))


class Keys(NamedTuple):
    """Holds the positions of some words among the keys, and which word each belongs to."""

    positions: tuple[int, ...]
    members: Tensor  # (batch, len(positions), words): 1 where the key belongs to the word


@dataclass(eq=False)
class Batch:
    """Knows the prompt and guidance branch of each row of a batch, and finds words in them."""

    size: int
    parts: tuple[Part, ...]  # equal ones, in order
    text_length: int
    prompts: Prompts | None
    chosen: tuple[Row, ...] | None = None  # the rows, where a processor has put them together
    # Of one attention call, where that differs from the denoiser's input.
    attended_size: int | None = None
    only_row: int | None = None
    attended_text: int | None = None
    tokens: Tokens | None = None  # the layout, where it is not that of the pipeline's own pass

    def __post_init__(self) -> None:
        self.branches = tuple(map(_branch, self.parts))
        self.outputs = self.size // len(self.parts)
        self.made: dict[object, Any] = {}  # by Call.once
        self._found: dict[object, Keys] = {}
        self._attended: dict[object, Batch] = {}

    def attended(self, size: int, row: int | None, text_length: int) -> "Batch":
        """Return this Batch as seen by one attention call, whose tensors have `size` rows.

        `row` says which row the call is for, in models that attend to each row separately.
        """
        if (size, row) == (self.size, None):
            return self
        seen = (size, row, text_length)
        whole = (self.size, self.parts, self.text_length, self.prompts, self.chosen)
        return self._attended.setdefault(seen, Batch(*whole, *seen))

    @functools.cached_property
    def rows(self) -> list[Row]:
        is_altered = self.attended_size is not None and self.only_row is None
        rows = list(self.chosen if self.chosen and not is_altered else self._usual_rows(is_altered))
        return rows if self.only_row is None else [rows[self.only_row]]

    def _usual_rows(self, is_altered: bool) -> list[Row]:
        prompts = self.prompts.count if self.prompts else 0
        # Some pipelines ignore the number of outputs that was asked for.
        expected = (prompts, self.prompts.outputs) if self.prompts and prompts else (self.outputs,)
        if self.size % len(self.parts) or self.outputs not in expected or is_altered:
            raise ModelError(
                f"Cannot tell which prompt each of {self.attended_size or self.size} rows belongs "
                f"to: they are not one per output and branch ({', '.join(self.parts)}). Switch "
                "off what adds or drops rows, such as image guidance or FasterCache. Models that "
                "fold frames into rows take no word edits."
            )
        return [
            Row(part, n, n * prompts // self.outputs)
            for part in self.parts
            for n in range(self.outputs)
        ]

    def find(
        self,
        targets: tuple[Target, ...],
        branches: Sequence[Branch],
        start: int,
        device: torch.device,
    ) -> Keys:
        """Return the key positions of these words in `branches`. The text begins at key `start`."""
        question = (targets, tuple(branches), start, device)
        if question not in self._found:
            found = [
                [
                    self.positions(target, row) if row.branch in branches else set()
                    for target in targets
                ]
                for row in self.rows
            ]
            union = sorted({position for row in found for word in row for position in word})
            union = [p for p in union if self.attended_text is None or p < self.attended_text]
            table = tuple(tuple(tuple(p in word for word in row) for p in union) for row in found)
            members = constant(table, device).view(len(found), len(union), len(targets))
            self._found[question] = Keys(tuple(start + position for position in union), members)
        return self._found[question]

    def positions(self, target: Target, row: Row) -> set[int]:
        """Return the token positions of `target` in the prompt of one batch row.

        A `target` that is already a position, or a tuple of them, is only checked to be in range.
        """
        if isinstance(target, int | tuple):
            positions = {target} if isinstance(target, int) else set(target)
            if not all(0 <= position < self.text_length for position in positions):
                raise PromptError(
                    f"Token position {target} is outside the text, 0 to {self.text_length - 1}."
                )
            return positions
        if not (self.prompts and self.prompts.count):
            raise PromptError(
                "This setting needs the prompt's text. Attach to a pipeline and pass `prompt`."
            )
        found = self.prompts.positions(target, row.branch, row.prompt)
        return {position for position in found if position < self.text_length}
