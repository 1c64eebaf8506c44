from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from diffattn.extend import Branches, Call, Edit, Output, SelectiveProcessor


class HeadScale(SelectiveProcessor):
    """Multiply the output of chosen heads, or switch them off.

    o_h ← strength · o_h, before the layer's output projection. Choose them with `heads` and
    `layers`. A head that is switched off is still computed.
    """

    strength: Annotated[float, Field(ge=0, le=100)] = 0.5
    """The multiplier. 0 switches the heads off."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    positional_settings = ("strength",)

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.strength == 1:
            call.log.note("the multiplier is 1")
            return
        yield Output(lambda out, _: out * self.strength)
