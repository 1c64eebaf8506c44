"""The prompt of one picture, and how much of it a pipeline's text encoders take in."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from diffattn import compat
from diffattn.core.attach import attach
from diffattn.errors import PromptError, SettingError
from diffattn.extend import Evaluation, Pass, Processor
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.prompts.words import Span
from diffattn.protocols import Pipeline
from diffattn.workflows.series import Generate, plain_text


class StoryPrompt(NamedTuple):
    """One picture's prompt."""

    prompt: str
    plain: str  # without the markup that other processors read
    scenes: list[Span]  # in `plain`
    own: int

    @classmethod
    def of(
        cls, subject: str, scenes: Sequence[str], own: int, processors: Sequence[Processor]
    ) -> "StoryPrompt":
        prompt = " ".join([subject, *scenes])
        plain, *pieces = (plain_text(each, processors) for each in (prompt, subject, *scenes))
        if plain != " ".join(pieces):
            raise PromptError("A weight's brackets reach beyond their scene. Close them within it.")
        starts = itertools.accumulate(len(piece) + 1 for piece in pieces)
        spans = [Span(start, stop - 1) for start, stop in itertools.pairwise(starts)]
        return cls(prompt, plain, spans, own)

    def tokens(self, encoding: TokenizedPrompt) -> list[list[int]]:
        """The positions of each scene."""
        found = [
            [n for n, token in encoding.tokens.items() if span.start <= token.start < span.stop]
            for span in self.scenes
        ]
        for span, tokens in zip(self.scenes, found, strict=True):
            if not tokens:
                text = self.plain[span.start : span.stop]
                raise PromptError(f"The pipeline cleans {text!r} out of the prompt. Reword it.")
        return found

    def whole_scenes(self, encoding: TokenizedPrompt) -> int:
        """How many of them reached the model."""
        reached = max((token.stop for token in encoding.tokens.values()), default=0)
        return sum(span.stop <= reached or not encoding.is_cut for span in self.scenes)


class _Encoded(Exception):
    """Ends a call of the pipeline before its first step."""


class _Listener(Processor):
    def change_inputs(self, now: Evaluation) -> Pass:
        raise _Encoded(positive_tokenized(now.batch.prompts))


def tokenized_by(pipe: Pipeline, generate: Generate, prompt: str) -> list[TokenizedPrompt]:
    try:
        with compat.without_progress_bar(pipe), attach(pipe, _Listener()):
            generate(prompt)
    except _Encoded as encoded:
        return encoded.args[0]
    raise SettingError("The pipeline took no step. Ask for more steps.")


def positive_tokenized(prompts: Prompts | None) -> list[TokenizedPrompt]:
    assert prompts is not None
    return prompts.tokenized("positive", 0)
