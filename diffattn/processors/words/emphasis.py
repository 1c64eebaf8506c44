from collections.abc import Iterator
from typing import Literal

from diffattn.core.prompts import markup
from diffattn.core.prompts.words import Marked
from diffattn.core.vocabulary.call import Call
from diffattn.core.vocabulary.edits import Edit
from diffattn.core.vocabulary.settings import Branches
from diffattn.processors.words.reweight import WordWeights


class Emphasis(WordWeights):
    """Read weights such as (word:1.4) from the prompt and the negative prompt.

    The text encoder gets the text without its markup. The weights act on attention, as in
    Reweight, and not on embeddings as in AUTOMATIC1111, ComfyUI and compel.
    """

    grammar: Literal["explicit", "a1111"] = "explicit"
    """explicit reads (text:weight) alone; a1111 also reads (text) as 1.1 and [text] as 1/1.1."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    def rewrite(self, prompt: str) -> Marked:
        return (
            markup.parse_a1111(prompt) if self.grammar == "a1111" else markup.parse_explicit(prompt)
        )

    def edits(self, call: Call) -> Iterator[Edit]:
        if not call.marks:
            call.log.note("the prompt gives no weights")
            return
        yield from self.multiply(call, {mark: mark.weight for mark in call.marks})
