"""The arguments of one pass of the denoiser, and ways of deriving others from them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend.batch import Batch, Row
from diffattn.extend.picture_geometry import Geometry
from diffattn.extend.schedule import Schedule
from diffattn.extend.tensors import map_tensors
from diffattn.families.base import Family, Part
from diffattn.families.streams import Arguments
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.tokens import Phrase


@dataclass(frozen=True)
class EncodedText:
    """Holds the prompts that a processor encoded with `Evaluation.encode`."""

    embeddings: Tensor  # (prompts, tokens, channels)
    arguments: Arguments  # of the denoiser, with one row for each prompt
    prompts: Prompts

    def positions(self, word: Phrase, index: int = 0) -> set[int]:
        return self.prompts.positions(word, "positive", index)


@dataclass(frozen=True)
class Pass:
    """Holds the arguments of one forward pass of the denoiser, and derives others from them.

    Latents are float32 (rows, channels, frames, height, width), in the scheduler's scale.
    """

    arguments: Arguments  # by the denoiser's names, with the first one as "latents"
    batch: Batch
    geometry: Geometry
    schedule: Schedule
    index: int  # of its timestep
    # This step's earlier passes, where branches run in turn. A derived pass has none.
    earlier: list["Pass"] = dataclasses.field(default_factory=list, init=False, repr=False)

    @property
    def rows(self) -> list[Row]:
        return self.batch.rows

    @property
    def latents(self) -> Tensor:
        return self.own(self._given) / self.schedule.input_scale(self.index)

    @property
    def _given(self) -> Any:
        given, start = (
            self.arguments["latents"],
            self.geometry.family.leading_tokens(self.arguments),
        )
        return given[:, start:] if start else given

    @property
    def embeddings(self) -> Tensor:
        """Return the encoded text: (rows, tokens, channels)."""
        return self.geometry.family.embeddings(self.arguments)

    def own(self, given: Any) -> Tensor:
        """Return a denoiser input or output as float32 (batch, latent channels, *grid).

        Any further channels, of conditions or predicted variances, are left out.
        """
        family, geometry = self.geometry.family, self.geometry
        grid = family.to_grid(given, geometry.latent_size)
        return grid[:, : family.latent_channels(geometry.config)].float()

    def replace(self, **arguments: Any) -> "Pass":
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def with_geometry(self, **changes: Any) -> "Pass":
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, **changes))

    def only(self, part: Part) -> "Pass":
        """Return a pass with only the batch rows of the guidance branch `part`.

        If this pass has none, they come from an earlier pass of the same step. Raises if none has
        any.
        """
        for each in (self, *self.earlier):
            if numbers := [n for n, row in enumerate(each.rows) if row.part == part]:
                return each.take(numbers)
        raise ModelError(
            f"This pass has no {part} rows. Call `only` on now.inputs before any other change. The "
            "positive branch is always there, and another once the pipeline has reached it."
        )

    def take(self, numbers: Sequence[int]) -> "Pass":
        """Return a pass with only these rows of the batch, in this order."""
        arguments = rows_of_arguments(
            self.geometry.family, self.arguments, self.batch.size, numbers
        )
        return self._with_rows(arguments, [self.rows[n] for n in numbers], self.batch.prompts)

    def with_latents(self, latents: Tensor) -> "Pass":
        """Return a pass with other latents, repeated as needed to fill the batch."""
        family, given = self.geometry.family, self._given
        grid = family.to_grid(given, self.geometry.latent_size)
        if len(grid) % len(latents) or latents.shape[1:] != self.own(given).shape[1:]:
            raise ModelError(
                f"Latents of the shape {tuple(latents.shape)} do not fit a pass whose own are "
                f"{tuple(self.latents.shape)}. Make them at the size that is generated."
            )
        scaled = (latents * self.schedule.input_scale(self.index)).to(grid)
        scaled = scaled.repeat(len(grid) // len(latents), 1, 1, 1, 1)
        whole = torch.cat([scaled, grid[:, latents.shape[1] :]], 1)
        changed = family.from_grid(whole, given)
        if start := family.leading_tokens(self.arguments):
            changed = torch.cat([self.arguments["latents"][:, :start], changed], 1)
        return self.replace(latents=changed)

    def with_embeddings(self, embeddings: Tensor) -> "Pass":
        """Return a copy of this pass with `embeddings` as its encoded text.

        They must broadcast to the present ones. Words are assumed to keep their token positions.
        """
        embeddings = embeddings.to(self.embeddings).expand_as(self.embeddings)
        family = self.geometry.family
        return self.replace(**family.uncached(family.with_embeddings(self.arguments, embeddings)))

    def with_text(self, text: EncodedText) -> "Pass":
        """Return a copy of this pass that uses the prompts in `text`.

        The pictures being generated are divided among those prompts evenly and in order.
        """
        count, outputs = len(text.embeddings), self.batch.outputs
        places = [n % outputs * count // outputs for n in range(self.batch.size)]
        own = rows_of_arguments(self.geometry.family, text.arguments, count, places)
        arguments = {**self.arguments, **self.geometry.family.with_text(self.arguments, own)}
        rows = [row._replace(prompt=n) for row, n in zip(self.rows, places, strict=True)]
        return self._with_rows(arguments, rows, text.prompts, self.batch.parts)

    def at(self, index: int) -> "Pass":
        """Return a pass with the same latents at the scheduler's timestep of this index."""
        timestep = self.schedule.scheduler.timesteps[index]
        changed = self.geometry.family.with_timestep(self.arguments, timestep, self.geometry.config)
        return dataclasses.replace(self.replace(**changed), index=index).with_latents(self.latents)

    def _with_rows(
        self,
        arguments: Arguments,
        rows: list[Row],
        prompts: Prompts | None,
        parts: tuple[Part, ...] | None = None,
    ) -> "Pass":
        parts = parts or tuple(dict.fromkeys(row.part for row in rows))
        family, config = self.geometry.family, self.geometry.config
        tokens = family.own_tokens(arguments, config, prompts.request if prompts else None)
        length = family.text_length(arguments)
        batch = Batch(len(rows), parts, length, prompts, tuple(rows), tokens=tokens)
        return dataclasses.replace(self, arguments=family.uncached(arguments), batch=batch)


def rows_of_arguments(
    family: Family, arguments: Arguments, size: int, numbers: Sequence[int]
) -> Arguments:
    """Return the denoiser's arguments cut down to the rows `numbers` of a batch of `size`."""

    def of_tensor(x: Tensor) -> Tensor:
        return x[list(numbers)] if x.ndim and len(x) == size else x

    def of(name: str, value: Any) -> Any:
        if name in family.listed_inputs:
            return [value[n] for n in numbers]
        if name in family.layered_inputs:
            return value[:, list(numbers)]
        return value if name in family.shared_inputs else map_tensors(of_tensor, value)

    return {name: of(name, value) for name, value in arguments.items()}
