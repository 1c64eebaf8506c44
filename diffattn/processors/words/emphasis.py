from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from diffattn.errors import ModelError, PromptError
from diffattn.extend import Branches, Call, Edit, Grammar, Marked, Weighting, parse_markup
from diffattn.processors.words.reweight import WordWeights

_NO_WEIGHTS = "the prompt gives no weights"
_OF_ATTENTION = ("during", "layers", "heads", "branch", "renormalize")


class Emphasis(WordWeights):
    """Read weights such as (word:1.4) from the prompt and the negative prompt.

    The text encoder gets the text without its markup. The weights act on CLIP's embeddings, as in
    AUTOMATIC1111, ComfyUI and compel, and on other models' attention, as in Reweight.
    """

    grammar: Grammar = "explicit"
    """explicit reads (text:1.4) alone; a1111 also (text), [text] and schedules; compel text++."""
    weighting: Weighting | None = None
    """attention, or on embeddings a1111, comfyui or compel. By default, embeddings for CLIP."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        if self.weighting not in (None, "attention") and (name := self._attention_setting()):
            raise ValueError(f'{name} needs weighting="attention"')
        return self

    def _attention_setting(self) -> str | None:
        fields = type(self).model_fields
        return next((x for x in _OF_ATTENTION if getattr(self, x) != fields[x].default), None)

    def rewrite(self, prompt: str) -> Marked:
        return parse_markup(prompt, self.grammar).mapped(self._with_weighting)

    def _with_weighting(self, prompt: Marked) -> Marked:
        if self.weighting == "compel" and any(span.weight < 1 for span in prompt.spans):
            raise PromptError(
                "For a weight below 1, compel blends in an encoding without the word, which is not "
                'done here. Give weighting="comfyui", which is compel\'s formula without that.'
            )
        if self.weighting or self._attention_setting():
            return prompt.changed(weighting=self.weighting or "attention")
        usual = "a1111" if self.grammar == "a1111" else "comfyui"
        return prompt.changed(weighting=usual, is_for_clip=True)

    def start(self) -> dict[str, bool]:
        return {"has_seen_weights": False}

    def edits(self, call: Call) -> Iterator[Edit]:
        if not call.marks:
            if not call.state["has_seen_weights"]:
                call.log.note(_NO_WEIGHTS)
            return
        call.state["has_seen_weights"] = True  # if only in the prompt of a region
        call.log.notes.pop(_NO_WEIGHTS, None)
        weighting = call.batch.prompts.weighting if call.batch.prompts else "attention"
        if weighting == "attention":
            yield from self.multiply(call, {mark: mark.weight for mark in call.marks})
        elif weighting == "a1111" and call.geometry.family.normalises_text:
            raise ModelError(
                'weighting="a1111" scales embeddings, which this model normalises again. Use '
                'weighting="attention".',
                field="Emphasis.weighting",
            )
        else:
            call.log.note(f"weighted the embeddings as {weighting} does")
