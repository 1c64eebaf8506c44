import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import (
    Bias,
    Call,
    Edit,
    Forbid,
    Fraction,
    Gain,
    Geometry,
    Keys,
    Probe,
    SelectiveProcessor,
    Unedited,
    Window,
    Word,
    index_of,
)
from diffattn.families.base import Kind
from diffattn.processors.analysis.running_maps import RunningMaps
from diffattn.processors.words.subject_masks import compact, thresholded, z_scores

PAPER_SETTINGS = ("smoothing", "exclusive", "gather", "delay")
# Of the compact preset, on the clock of `gather`: when the edits begin, and how fast maps fade.
SETTLING, MEMORY = 0.125, 0.11
UPDATES = 8  # of the masks, in one evaluation
OUTSIDE_BIAS = -1.0  # added to the logits of the subjects' words outside all masks


class _Masks(NamedTuple):
    masks: Tensor
    text_edits: list[Gain | Bias]
    empty: list[tuple[Tensor, Tensor]]  # by subject: the rows with no mask, and those that name it


class DeLeak(SelectiveProcessor):
    """Keep the attributes of one subject from leaking into another.

    A subject's mask is where the picture has attended most to its words. Inside it, those words are
    strengthened, and the other subjects' words are hidden. That is DeLeaker (Ventura et al., 2025,
    arXiv 2510.15015). The compact preset is our own: each mask is one disc that follows the latest
    maps, the words are weakened outside all masks, and no subject's words attend to another's.
    """

    subjects: Annotated[tuple[Word, ...], Field(min_length=2)]
    """Two or more words or phrases, one for each subject."""
    preset: Literal["paper", "compact", "auto"] = "paper"
    """paper is DeLeaker, compact suits round subjects, and auto is compact except on FLUX.1."""
    strength: Annotated[float, Field(gt=0, le=100)] = 1.2
    """The factor on the attention to a subject's own words; for paper, on their logits."""
    image_text: bool = True
    """Hide the other subjects' words."""
    image_image: bool = False
    """Also cut the strongest links between masks. Costly, and needs dense attention."""
    mask_threshold: Annotated[float, Field(ge=0)] = 1.0
    """A mask holds the tokens this many standard deviations above the map's mean."""
    link_threshold: Annotated[float, Field(ge=0)] = 1.0
    """A link is cut when it is this many standard deviations above the mean link."""
    smoothing: Annotated[int, Field(ge=0, le=32)] | None = 1
    """For paper: the radius in tokens of specks removed. None is 1 per 32 of the grid's side."""
    exclusive: bool = False
    """For paper: give a token in several masks to the likeliest subject, and not to none."""
    gather: Window = (0.01, 0.6)
    """For paper: when the maps are gathered, as fractions of the blocks run within `during`."""
    delay: Fraction = 0.015
    """For paper: when the edits begin, as a fraction of the blocks run within `during`."""

    needs_grid: ClassVar[bool] = True
    reads_step: ClassVar[bool] = True

    @model_validator(mode="after")
    def _fits_preset(self) -> Self:
        fields = type(self).model_fields
        changed = [x for x in PAPER_SETTINGS if getattr(self, x) != fields[x].default]
        if changed and self.preset == "compact":
            raise SettingError(
                f'DeLeak takes `{changed[0]}` only with preset="paper". Leave one out.'
            )
        return self

    def _is_compact(self, geometry: Geometry) -> bool:
        if self.preset == "auto":
            return geometry.family.checkpoint(geometry.config) != "FLUX.1"
        return self.preset == "compact"

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "cross", "joint") if self.image_image else ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return self.subjects

    def required_kernel(self) -> Literal["dense"] | None:
        return "dense" if self.image_image else None

    def start(self) -> RunningMaps:
        return RunningMaps()

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.strength == 1 and not (self.image_text or self.image_image):
            call.log.note("all three edits are switched off")
            return
        history: RunningMaps = call.state
        is_compact, (start, stop) = self._is_compact(call.geometry), self.during
        call.log.note(f"preset={'compact' if is_compact else 'paper'}")
        (first, last), delay = ((0, 1), SETTLING) if is_compact else (self.gather, self.delay)
        clock = (call.progress - start) / (stop - start)
        has_text = call.layer.kind != "self"
        # With very few steps the window can be missed, and then one look is better than none.
        gathers = has_text and first <= clock and (clock < last or not history)
        acts = delay <= clock and (gathers or bool(history))
        keys = call.find(self.subjects)

        def respond(unedited: Unedited) -> Iterator[Gain | Bias | Forbid]:
            if gathers:
                maps = call.word_maps(unedited.of(keys.positions), keys)
                history.add(call, maps * math.exp(clock / MEMORY) if is_compact else maps)
            if not acts:
                return
            if is_compact:
                found = self._latest_masks(call, history)
            elif gathers or clock < last:
                found = self._find_masks(call, history)
            else:
                found = call.once(self._find_masks, history)
            for subject, (is_empty, is_named) in zip(self.subjects, found.empty, strict=True):
                call.log.tally(f"the mask of {subject!r} was empty", is_empty, among=is_named)
            yield from found.text_edits if has_text else ()
            if self.image_image and call.layer.kind != "cross":
                yield from self._cut_links(call, found.masks, unedited)

        if gathers or acts:
            yield Probe(keys.positions if has_text else (), respond)

    def _latest_masks(self, call: Call, history: RunningMaps) -> _Masks:
        """Return the subjects' masks, found from the attention maps in `history`.

        They are recomputed only a few times a step, which is faster than in every layer.
        """
        latest = call.once(_no_masks_yet, history, call.layer.kind)
        if (time := (call.step, UPDATES * call.layer.block // call.layer.blocks)) not in latest:
            latest.clear()
            latest[time] = self._find_masks(call, history)
        return latest[time]

    def _find_masks(self, call: Call, history: RunningMaps) -> _Masks:
        keys, z = call.find(self.subjects), z_scores(history.of_rows(call))
        if is_compact := self._is_compact(call.geometry):
            on_grid = compact(z, self.mask_threshold)
        else:
            on_grid = thresholded(z, self.mask_threshold, self.smoothing, self.exclusive)
        masks = _among_queries(call, on_grid)
        text_edits = self._compact_edits if is_compact else self._paper_edits
        edits = [] if call.layer.kind == "self" else [*text_edits(call, keys, masks)]
        empty = zip(~masks.any(1).T, keys.members.any(1).T, strict=True)
        return _Masks(masks, edits, [*empty])

    def _paper_edits(self, call: Call, keys: Keys, masks: Tensor) -> Iterator[Gain | Bias]:
        inside, members = masks.float()[:, None], keys.members.mT[:, None]
        own, foreign = inside @ members > 0, inside @ (members.amax(2, keepdim=True) - members) > 0
        yield Gain(keys.positions, torch.where(own, self.strength, 1.0))
        if self.image_text:
            yield Bias(keys.positions, torch.where(foreign, -math.inf, 0.0))

    def _compact_edits(self, call: Call, keys: Keys, masks: Tensor) -> Iterator[Gain | Bias]:
        inside, members = masks.float()[:, None], keys.members.mT[:, None]
        amount = (inside @ members > 0) * math.log(self.strength)
        if self.image_text:
            named = members.amax(2, keepdim=True)
            amount[:, :, call.picture] += (
                OUTSIDE_BIAS * named * (1 - inside[:, :, call.picture].sum(-1, True))
            )
            if call.layer.kind == "joint":  # a subject's words are inside its mask too
                inside[:, 0, index_of(keys.positions, inside.device)] = keys.members
            amount = amount.masked_fill(
                (inside @ (named - members) > 0) & (inside @ members == 0), -math.inf
            )
        yield Bias(keys.positions, amount)

    def _cut_links(self, call: Call, masks: Tensor, unedited: Unedited) -> Iterator[Forbid]:
        for row, row_masks in enumerate(masks):
            regions = [mask.nonzero().flatten() for mask in row_masks.T]
            for queries, keys in itertools.permutations(regions, 2):
                if len(queries) * len(keys) > 1:
                    links = unedited.between(row, queries, keys, call.heads)
                    strong = links > links.mean() + self.link_threshold * links.std()
                    yield Forbid(row, queries, keys, strong[None])


def _no_masks_yet(call: Call, history: RunningMaps, kind: Kind) -> dict[tuple[int, int], _Masks]:
    return {}


def _among_queries(call: Call, masks: Tensor) -> Tensor:
    """Flatten picture masks (batch, subjects, *grid) to (batch, queries, subjects).

    Queries outside the picture, such as the text's, are False.
    """
    others = (call.picture.start, call.attention.q.shape[2] - call.picture.stop)
    return F.pad(masks.flatten(2), others).mT
