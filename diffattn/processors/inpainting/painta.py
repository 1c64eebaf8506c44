import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import (
    EVERY_WORD,
    Call,
    Edit,
    Evaluation,
    Keys,
    Observe,
    OneOrMore,
    Output,
    Processor,
    Recompute,
    Row,
    Window,
    Word,
    constant,
)
from diffattn.families.base import Family
from diffattn.images.regions import Region, warn_if_stretched
from diffattn.processors.analysis.running_maps import smoothed

USUAL_LEVELS = (1, 2)  # of a UNet: half and a quarter of the latent's side


class PromptInHole(Processor):
    """Holds the settings that PAIntA and RASG share: a hole, and the words that should fill it."""

    mask: Region
    """The hole: a mask, or a box (x0, y0, x1, y1) in fractions."""
    words: Annotated[tuple[Word, ...], Field(min_length=1), OneOrMore] | None = None
    """What the hole should show. By default the whole prompt and its end token."""

    runs_side_passes: ClassVar[bool] = True

    needs_grid: ClassVar[bool] = True

    def required_words(self) -> Sequence[Word]:
        return self.words or ()

    def keys(self, call: Call) -> Keys:
        """Return where the words that describe the inpainting mask's content lie among the keys.

        The result treats them all as one word.
        """
        rows = [self._positions(call, row) for row in call.batch.rows]
        union = sorted(p for p in set().union(*rows) if p < call.text.stop - call.text.start)
        if not union:
            raise ModelError(f"{type(self).__name__} needs a prompt that says what the hole shows.")
        members = tuple(tuple((p in row,) for p in union) for row in rows)
        positions = tuple(call.text.start + p for p in union)
        return Keys(positions, constant(members, call.attention.q.device))

    def hole(self, call: Call) -> Tensor:
        """Return True for each token of the picture that lies in the hole."""
        warn_if_stretched([self.mask], call.geometry.latent_size, call.log.warn)
        return self.mask.tokens(call.geometry.grid).flatten().to(call.attention.q.device)

    def _positions(self, call: Call, row: Row) -> set[int]:
        if self.words:
            return set().union(*(call.batch.positions(word, row) for word in self.words))
        positions = call.batch.positions(EVERY_WORD, row)
        return positions | {position + 1 for position in positions}


class PAIntA(PromptInHole):
    """Keep a hole from copying those parts of its surroundings that do not match the prompt.

    S'[i, j] = c[j] · S[i, j] for queries i in the hole and keys j outside it. With a[j] the blurred
    attention of token j to the words in that block, c = clip((a − median a) / max a, 0, 1). From
    HD-Painter (arXiv 2312.14091). Here a is read in one pass without edits.
    """

    during: Window = (0.0, 0.5)
    """Fractions of the run. As published, its first half."""

    def unmet_requirement(self, family: Family) -> str | None:
        return None if family.text else "needs a prompt, and this model reads no text"

    def start(self) -> dict[tuple[int, int], Tensor]:
        """Return a generation's state: an empty dict, keyed by (block, output).

        It will hold how well each picture token matches the words.
        """
        return {}

    def before_evaluation(self, now: Evaluation) -> None:
        if "positive" not in now.batch.parts:  # both branches use the positive one's
            return
        matches: dict[tuple[int, int], Tensor] = {}
        levels: dict[int, int] = {}  # of the blocks in which the picture attends to itself

        def record(call: Call, keys: Keys, probabilities: Tensor) -> None:
            maps = call.word_maps(probabilities, keys)[:, 0]
            for row, attention in zip(call.batch.rows, maps, strict=True):
                matches[call.layer.block, row.output] = _match(attention)

        def watch(call: Call) -> Iterator[Edit]:
            if call.layer.kind != "cross":
                levels[call.layer.block] = call.geometry.level
            if call.layer.kind != "self":
                keys = self.keys(call)
                yield Observe(keys.positions, functools.partial(record, call, keys))

        now.watch(now.inputs.only("positive"), watch)
        blocks = levels.keys() & {block for block, _ in matches}
        if not blocks:
            raise ModelError(
                "PAIntA needs blocks in which the picture attends both to the text and to itself, "
                "by softmax and not linear attention. Choose whole blocks with `layers=`."
            )
        if self.layers is None:
            blocks = {block for block in blocks if levels[block] in USUAL_LEVELS} or blocks
        now.state.clear()
        now.state.update({key: c for key, c in matches.items() if key[0] in blocks})

    def edits(self, call: Call) -> Iterator[Edit]:
        if call.layer.kind == "cross" or (call.layer.block, 0) not in call.state:
            return
        hole = call.once(self.hole)
        c = torch.stack([call.state[call.layer.block, row.output] for row in call.batch.rows])
        others = (call.picture.start, call.attention.k.shape[2] - call.picture.stop)
        factor = F.pad(c.where(~hole, 1.0), others, value=1.0)[:, None, :, None]

        def in_hole(out: Tensor, again: Recompute) -> Tensor:
            k = again.attention.k
            return again(k=(k * factor).to(k.dtype)).where(F.pad(hole, others)[:, None], out)

        yield Output(in_hole)


def _match(attention: Tensor) -> Tensor:
    """Turn a word map (frames, height, width) into how well each token matches, from 0 to 1."""
    a = smoothed(attention, edges="constant").flatten()
    return ((a - a.median()) / a.max().clamp(min=torch.finfo(a.dtype).tiny)).clamp(0, 1)
