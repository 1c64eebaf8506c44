from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call, Edit, Output, Recompute, SelectiveProcessor, Settings
from diffattn.families.base import Family, Kind
from diffattn.images.regions import Region

Shift = Annotated[float, Field(ge=0, le=10)]
TOP_HALF = Region.of((0, 0, 1, 0.5))


class BrushStrengths(Settings):
    strength: Shift = 0.3
    """The shift towards the subject, α_c."""
    text_strength: Shift = 0.3
    """The shift towards the prompt, α_p."""
    head_strength: Shift = 0.2
    """The head that attends most to the prompt is multiplied by 1 plus this, the least by 1."""


class InContextBrush(BrushStrengths, SelectiveProcessor):
    """Draw one part of a picture, the scene, towards another, the subject, and towards the prompt.

    For the scene's queries o ← o + α_p P_text V_text + α_c P_subject V_subject. Then each head is
    weighted by how much the scene attends to the text. After In-Context Brush, with its constants.
    The workflow `Insert` lays out the picture.
    """

    subject: Region = TOP_HALF
    """Where the subject is. The rest of the picture is the scene."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("joint",)

    def unmet_requirement(self, family: Family) -> str | None:
        return "needs a model of still pictures" if family.is_video else None

    def edits(self, call: Call) -> Iterator[Edit]:
        shifts = bool(self.strength or self.text_strength)
        # Blocks of two streams project the text with weights of its own.
        if shifts and getattr(call.layer.module, "add_q_proj", None) is None:
            call.log.note("no feature shift in blocks of a single stream, as published")
            shifts = False
        if not (shifts or self.head_strength):
            call.log.note("nothing to do on some layers, where the strengths that apply are 0")
            return
        text, subject, scene = call.once(self._groups)

        def change(out: Tensor, again: Recompute) -> Tensor:
            # One more attention gives both: the shift, and in a last channel the text's share.
            v = again.attention.v
            values = [v * (self.text_strength * text + self.strength * subject)] if shifts else []
            found = again(v=torch.cat([*values, text.expand(*v.shape[:3], 1)], -1).to(v.dtype))
            found = scene * found
            if shifts:
                out = out + found[..., :-1]
            return out * self._head_weights(call, found[..., -1].sum(-1))

        yield Output(change)

    def _groups(self, call: Call) -> Tensor:
        """Return 0/1 masks of the text's, the subject's and the scene's tokens: (3, tokens, 1)."""
        q, inside = call.attention.q, self.subject.tokens(call.geometry.grid).flatten()
        if inside.all():
            raise SettingError("InContextBrush's subject leaves no scene. Make it smaller.")
        groups = torch.zeros(3, q.shape[2], 1)
        groups[0, call.text] = 1
        groups[1:, call.picture, 0] = torch.stack([inside, ~inside]).float()
        return groups.to(q.device)

    def _head_weights(self, call: Call, shares: Tensor) -> Tensor:
        """Return a factor for each head's output: (batch, heads, 1, 1).

        `shares` is each head's attention to the text. The factor runs from 1 for the lowest share
        to 1 + `head_strength` for the highest.
        """
        a = call.attention
        others = (a.heads.start, (call.layer.heads or a.heads.stop) - a.heads.stop)
        least, most = a.across_devices(F.pad(shares, others)).aminmax(dim=1, keepdim=True)
        ranks = (shares - least) / (most - least + torch.finfo(shares.dtype).eps)
        return 1 + self.head_strength * ranks[..., None, None]
