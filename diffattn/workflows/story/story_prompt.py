"""The prompt of one picture, and how much of it a pipeline's text encoders take in."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from diffattn.core.attach.api import attach
from diffattn.core.prompts.encoding import Prompts
from diffattn.core.prompts.tokens import Reading
from diffattn.core.prompts.words import Span
from diffattn.core.vocabulary.evaluation import Evaluation
from diffattn.core.vocabulary.passes import Pass
from diffattn.core.vocabulary.processor import Processor
from diffattn.errors import PromptError, SettingError
from diffattn.workflows.series import Generate, plain_text


class Telling(NamedTuple):
    """One picture's prompt."""

    prompt: str
    plain: str  # without the markup that other processors read
    scenes: list[Span]  # in `plain`
    own: int

    @classmethod
    def of(
        cls, subject: str, scenes: Sequence[str], own: int, processors: Sequence[Processor]
    ) -> "Telling":
        prompt = " ".join([subject, *scenes])
        plain, *pieces = (plain_text(each, processors) for each in (prompt, subject, *scenes))
        if plain != " ".join(pieces):
            raise PromptError("A weight's brackets reach beyond their scene. Close them within it.")
        starts = itertools.accumulate(len(piece) + 1 for piece in pieces)
        spans = [Span(start, stop - 1) for start, stop in itertools.pairwise(starts)]
        return cls(prompt, plain, spans, own)

    def tokens(self, reading: Reading) -> list[list[int]]:
        """The positions of each scene."""
        found = [
            [n for n, token in reading.tokens.items() if span.start <= token.start < span.stop]
            for span in self.scenes
        ]
        for span, tokens in zip(self.scenes, found, strict=True):
            if not tokens:
                text = self.plain[span.start : span.stop]
                raise PromptError(f"The pipeline cleans {text!r} out of the prompt. Reword it.")
        return found

    def whole_scenes(self, reading: Reading) -> int:
        """How many of them reached the model."""
        reached = max((token.stop for token in reading.tokens.values()), default=0)
        return sum(span.stop <= reached or not reading.is_cut for span in self.scenes)


class _Encoded(Exception):
    """Ends a call of the pipeline before its first step."""


class _Listener(Processor):
    def change_inputs(self, now: Evaluation) -> Pass:
        raise _Encoded(positive_readings(now.batch.prompts))


def readings_of(pipe: Any, generate: Generate, prompt: str) -> list[Reading]:
    bar = getattr(pipe, "_progress_bar_config", {})
    pipe.set_progress_bar_config(disable=True)
    try:
        with attach(pipe, _Listener()):
            generate(prompt)
    except _Encoded as encoded:
        return encoded.args[0]
    finally:
        pipe.set_progress_bar_config(**bar)
    raise SettingError("The pipeline took no step. Ask for more steps.")


def positive_readings(prompts: Prompts | None) -> list[Reading]:
    assert prompts is not None
    return prompts.readings("positive", 0)
