import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.core.vocabulary.batch import Keys
from diffattn.core.vocabulary.call import Call
from diffattn.core.vocabulary.edits import Bias, Edit, Forbid, Gain, Probe, Unedited
from diffattn.core.vocabulary.processor import SelectiveProcessor
from diffattn.core.vocabulary.settings import Fraction, Window, Word
from diffattn.families.base import Kind
from diffattn.processors.analysis.running_maps import RunningMaps

PUBLISHED_GRID = 32  # the side of the grid for which the 3×3 opening was chosen


class _Found(NamedTuple):
    masks: Tensor
    text_edits: list[Gain | Bias]
    empty: list[tuple[Tensor, Tensor]]  # by subject: the rows with no mask, and those that name it


class DeLeak(SelectiveProcessor):
    """Keep the attributes of one subject from leaking into another.

    A subject's mask is where the picture has attended most to its words. Inside it, the logits of
    those words are multiplied by `strength`, and the other subjects' words are hidden.
    After DeLeaker (Ventura et al., 2025, arXiv 2510.15015), with its constants.
    """

    subjects: Annotated[tuple[Word, ...], Field(min_length=2)]
    """Two or more words or phrases, one for each subject."""
    strength: Annotated[float, Field(gt=0, le=100)] = 1.2
    """The factor on the logits of a subject's own words. 1 switches this edit off."""
    image_text: bool = True
    """Hide the other subjects' words."""
    image_image: bool = False
    """Also cut the strongest links between masks. Costly, and needs dense attention."""
    mask_threshold: Annotated[float, Field(ge=0)] = 1.0
    """A mask holds the tokens this many standard deviations above the map's mean."""
    link_threshold: Annotated[float, Field(ge=0)] = 1.0
    """A link is cut when it is this many standard deviations above the mean link."""
    smoothing: Annotated[int, Field(ge=0, le=32)] | None = None
    """Radius in tokens of the specks removed from masks. By default 1 per 32 of the grid's side."""
    exclusive: bool = True
    """Give a token in several masks to the likeliest subject. If false it sees none of them."""
    gather: Window = (0.01, 0.6)
    """When the maps are gathered, as fractions of the blocks run within `during`."""
    delay: Fraction = 0.015
    """When the edits begin, on the same clock."""

    def __init__(self, subjects: Sequence[Word], **settings: Any) -> None:
        settings["subjects"] = subjects
        super().__init__(**settings)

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
        start, stop = self.during
        clock = (call.progress - start) / (stop - start)
        has_text = call.layer.kind != "self"
        # With very few steps the window can be missed, and then one look is better than none.
        gathers = has_text and self.gather[0] <= clock and (clock < self.gather[1] or not history)
        acts = self.delay <= clock and (gathers or bool(history))
        keys = call.find(self.subjects)

        def respond(unedited: Unedited) -> Iterator[Gain | Bias | Forbid]:
            if gathers:
                history.add(call, call.word_maps(unedited.of(keys.positions), keys))
            if acts:
                is_settled = clock >= self.gather[1] and not gathers
                found = call.once(self._find, history) if is_settled else self._find(call, history)
                for subject, (is_empty, is_named) in zip(self.subjects, found.empty, strict=True):
                    call.log.tally(f"the mask of {subject!r} was empty", is_empty, among=is_named)
                yield from found.text_edits
                if self.image_image and call.layer.kind != "cross":
                    yield from self._cut_links(call, found.masks, unedited)

        if gathers or acts:
            yield Probe(keys.positions if has_text else (), respond)

    def _find(self, call: Call, history: RunningMaps) -> _Found:
        keys, masks = call.find(self.subjects), self._masks(call, history.of_rows(call))
        edits = [] if call.layer.kind == "self" else [*self._text_edits(keys, masks)]
        empty = zip(~masks.any(1).T, keys.members.any(1).T, strict=True)
        return _Found(masks, edits, [*empty])

    def _masks(self, call: Call, maps: Tensor) -> Tensor:
        """From maps (batch, subjects, *grid) to bool (batch, queries, subjects)."""
        attention = maps.flatten(2)
        spread = attention.std(-1, keepdim=True) if attention.shape[-1] > 1 else attention
        z_scores = (attention - attention.mean(-1, keepdim=True)) / spread.clamp(min=1e-30)
        side = math.sqrt(math.prod(maps.shape[-2:]))
        radius = int(side / PUBLISHED_GRID + 0.49) if self.smoothing is None else self.smoothing
        masks = _smoothed((z_scores > self.mask_threshold).view(maps.shape), radius).flatten(2)
        if self.exclusive:
            winner = z_scores.masked_fill(~masks, -math.inf).argmax(1, keepdim=True)
            masks = masks & torch.zeros_like(masks).scatter_(1, winner, True)
        return F.pad(masks, (call.picture.start, call.attention.q.shape[2] - call.picture.stop)).mT

    def _text_edits(self, keys: Keys, masks: Tensor) -> Iterator[Gain | Bias]:
        inside, members = masks.float()[:, None], keys.members.mT[:, None]
        own, foreign = inside @ members > 0, inside @ (members.amax(2, keepdim=True) - members) > 0
        yield Gain(keys.positions, torch.where(own, self.strength, 1.0))
        if self.image_text:
            yield Bias(keys.positions, torch.where(foreign, -math.inf, 0.0))

    def _cut_links(self, call: Call, masks: Tensor, unedited: Unedited) -> Iterator[Forbid]:
        for row, row_masks in enumerate(masks):
            regions = [mask.nonzero().flatten() for mask in row_masks.T]
            for queries, keys in itertools.permutations(regions, 2):
                if len(queries) * len(keys) > 1:
                    links = unedited.between(row, queries, keys, call.heads)
                    strong = links > links.mean() + self.link_threshold * links.std()
                    yield Forbid(row, queries, keys, strong[None])


def _smoothed(masks: Tensor, radius: int) -> Tensor:
    """Open, then close with twice the radius, frame by frame, ignoring what is off the grid."""

    def dilate(x: Tensor, by: int) -> Tensor:
        return F.max_pool2d(x, 2 * by + 1, stride=1, padding=by)

    def erode(x: Tensor, by: int) -> Tensor:
        return -dilate(-x, by)

    if radius == 0:
        return masks
    opened = dilate(erode(masks.flatten(1, 2).float(), radius), radius)
    return erode(dilate(opened, 2 * radius), 2 * radius).view(masks.shape) > 0
