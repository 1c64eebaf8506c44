from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from diffattn.errors import PromptError
from diffattn.extend import Branches, Call, Edit, Grammar, Marked, Weighting, parse_markup
from diffattn.families.base import Family
from diffattn.processors.words.reweight import WordWeights

_NO_WEIGHTS = "the prompt gives no weights"
_OF_ATTENTION = ("during", "layers", "heads", "branch", "renormalize")


class Emphasis(WordWeights):
    """Read weights such as (word:1.4) from the prompt and the negative prompt.

    The text encoder gets the text without its markup. The weights act on attention, as in
    Reweight, or on the embeddings, as in AUTOMATIC1111, ComfyUI and compel.
    """

    grammar: Grammar = "explicit"
    """explicit reads (text:1.4) alone; a1111 also (text), [text] and schedules; compel text++."""
    weighting: Weighting = "attention"
    """What weights act on: attention, or the embeddings, as in a1111, comfyui or compel."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        fields = type(self).model_fields
        given = [name for name in _OF_ATTENTION if getattr(self, name) != fields[name].default]
        if given and self.weighting != "attention":
            raise ValueError(f'{given[0]} needs weighting="attention"')
        return self

    def unmet_requirement(self, family: Family) -> str | None:
        if self.weighting == "a1111" and family.normalises_text:
            return 'scales embeddings, which this model normalises again. Use weighting="attention"'
        return None

    def rewrite(self, prompt: str) -> Marked:
        return self._with_weighting(parse_markup(prompt, self.grammar))

    def _with_weighting(self, prompt: Marked) -> Marked:
        if self.weighting == "compel" and any(span.weight < 1 for span in prompt.spans):
            raise PromptError(
                "For a weight below 1, compel blends in an encoding without the word, which is not "
                'done here. Give weighting="comfyui", which is compel\'s formula without that.'
            )
        if at := prompt.at:
            prompt = prompt.changed(at=lambda step, steps: self._with_weighting(at(step, steps)))
        return prompt.changed(weighting=self.weighting)

    def start(self) -> dict[str, bool]:
        return {"has_seen_weights": False}

    def edits(self, call: Call) -> Iterator[Edit]:
        if not call.marks:
            if not call.state["has_seen_weights"]:
                call.log.note(_NO_WEIGHTS)
            return
        call.state["has_seen_weights"] = True  # if only in the prompt of a region
        call.log.notes.pop(_NO_WEIGHTS, None)
        if self.weighting != "attention":
            call.log.note(f"weighted the embeddings as {self.weighting} does")
        else:
            yield from self.multiply(call, {mark: mark.weight for mark in call.marks})
