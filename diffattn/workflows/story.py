"""The Story workflow, with its prompts, its two processors and its edits to text embeddings."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, InstanceOf, PositiveInt
from torch import Tensor

from diffattn import compat
from diffattn.core.attach import attach
from diffattn.errors import ModelError, PromptError, SettingError
from diffattn.extend import (
    Call,
    Edit,
    Evaluation,
    ExtraKeys,
    Fraction,
    Pass,
    Processor,
    Report,
    SelectiveProcessor,
    Settings,
    Workflow,
    WorkflowOutput,
)
from diffattn.families import family_in
from diffattn.families.base import Kind
from diffattn.prompts.chunking import clip_streams, cutting
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.prompts.words import Span
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import checked_pictures
from diffattn.workflows.scenes import (
    Generate,
    Texts,
    collecting,
    from_one_noise,
    plain_text,
    prompt_of,
    stacks_for,
)

Reweighting = tuple[Fraction, Annotated[float, Field(ge=0, le=10)]]
LARGEST_GAIN = 1000  # well inside float16, and far beyond what leaves a picture


class StoryPrompt(NamedTuple):
    """Holds one picture's prompt, each scene's span in it, and the index of the scene to draw."""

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
        """Return the token positions of each scene."""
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
        """Return how many scene descriptions fit whole into `encoding`, the tokenized prompt."""
        reached = max((token.stop for token in encoding.tokens.values()), default=0)
        return sum(span.stop <= reached or not encoding.is_cut for span in self.scenes)


class _Encoded(Exception):
    """Carries the tokenized prompt out of a pipeline call, ending it before its first step."""


class _StopAfterEncoding(Processor):
    def change_inputs(self, now: Evaluation) -> Pass:
        raise _Encoded(positive_tokenized(now.batch.prompts))


def tokenized_by(pipe: Pipeline, generate: Generate, prompt: str) -> list[TokenizedPrompt]:
    """Return a prompt as each text encoder tokenizes it, by starting a generation."""
    try:
        with compat.without_progress_bar(pipe), attach(pipe, _StopAfterEncoding()):
            generate(prompt)
    except _Encoded as encoded:
        return encoded.args[0]
    raise SettingError("The pipeline took no step. Ask for more steps.")


def positive_tokenized(prompts: Prompts | None) -> list[TokenizedPrompt]:
    assert prompts is not None
    return prompts.tokenized("positive", 0)


class StorySettings(Settings):
    express: Reweighting = (0.01, 1.0)
    """a and b, which make each singular value σ of the scene's embeddings b·σ·exp(a·σ)."""
    suppress: Reweighting = (0.01, 0.05)
    """a and b, which make each singular value σ of another scene's embeddings b·σ·exp(−a·σ)."""
    strength: Annotated[float, Field(ge=0, le=100)] = 1.0
    """The weight in attention of the subject's keys from a picture of it alone. 0 is off."""
    decorrelate: Fraction = 0.0
    """How far the scenes' mean embeddings are first made orthogonal. 1 is DeCorStory."""


class SubjectKeys:
    """Stores the attention keys and values of the subject's words, for reuse in other scenes.

    They are kept per layer and batch, and in joint attention per step too.
    """

    def __init__(self) -> None:
        self._kept: dict[object, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)

    def keep(self, call: Call, positions: list[int]) -> None:
        step = call.step if call.layer.kind == "joint" else 0  # only there do they see the picture
        k, v = (x[:, :, call.text][:, :, positions] for x in (call.attention.k, call.attention.v))
        self._kept[call.layer.name, *call.batch.rows][step] = k, v

    def get(self, call: Call) -> tuple[Tensor, Tensor]:
        steps = self._kept[call.layer.name, *call.batch.rows]
        return steps[min(steps, key=lambda step: abs(step - call.step))]  # a cache may skip some


class _OnText(SelectiveProcessor):
    keys: InstanceOf[SubjectKeys]

    on_prompts_of = "Story"

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")


class _Portrait(_OnText):
    """Records the keys of the subject's words and start token, while it is drawn alone."""

    def edits(self, call: Call) -> Sequence[Edit]:
        if any(row.branch == "positive" for row in call.batch.rows):
            positions = set()
            for encoding in positive_tokenized(call.batch.prompts):
                has_start_token = min(encoding.tokens, default=0) == encoding.start + 1
                positions |= {*encoding.tokens, *[encoding.start] * has_start_token}
            self.keys.keep(call, sorted(positions))
        return ()


class _Scene(_OnText):
    """Applies singular-value reweighting and identity-preserving cross-attention to one scene."""

    story: InstanceOf[StorySettings]
    story_prompt: InstanceOf[StoryPrompt]

    def start(self) -> dict[str, Tensor]:
        return {}

    def change_inputs(self, now: Evaluation) -> Pass:
        rows = [n for n, row in enumerate(now.inputs.rows) if row.branch == "positive"]
        if not rows:
            return now.inputs
        embeddings = now.inputs.embeddings.clone()
        if not now.state:  # it is the same in every step, and for every output
            now.state["text"] = self._text(
                embeddings[rows[0]], positive_tokenized(now.batch.prompts)
            )
        embeddings[rows] = now.state["text"]
        return now.inputs.with_embeddings(embeddings)

    def _text(self, given: Tensor, tokenized: Sequence[TokenizedPrompt]) -> Tensor:
        story, whole = self.story, given.to("cpu", torch.float64, copy=True)
        for encoding in tokenized:
            scenes = self.story_prompt.tokens(encoding)
            end = list(range(max(encoding.tokens) + 1, min(encoding.rows.stop, len(whole))))
            text = decorrelated(whole[:, encoding.channels], scenes, story.decorrelate)
            own = scenes.pop(self.story_prompt.own)
            for other in scenes:
                text = reweighted(text, other + end, -story.suppress[0], story.suppress[1])
            whole[:, encoding.channels] = reweighted(text, own + end, *story.express)
        return whole.to(given)

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.story.strength and any(row.branch == "positive" for row in call.batch.rows):
            q = call.attention.q
            bias = torch.full((1, 1, q.shape[2], 1), -math.inf, device=q.device)
            bias[:, :, call.picture] = math.log(self.story.strength)
            yield ExtraKeys(*self.keys.get(call), query_bias=bias, of_words=True)


class Story(StorySettings, Workflow):
    """Draw the prompt's subject in several scenes, and keep its looks.

    Every picture starts from the same noise and from one prompt that holds all scenes, of which one
    is strengthened and the others are weakened. One-Prompt-One-Story (Liu et al., 2025,
    arXiv 2501.13554); with `decorrelate`, after DeCorStory (arXiv 2602.01306).
    """

    prompts = ("scenes",)

    scenes: Texts
    """The words that follow the prompt, for each picture."""
    scenes_at_once: PositiveInt = 10
    """The most scenes in one prompt. Fewer are taken where the text encoder has no room."""
    any_model: bool = False
    """Run on models other than SDXL and SD too, although the constants were not made for them."""

    def baseline(self) -> "Story":
        """Return a Story whose pictures share only their seed, for comparisons."""
        return Story(self.scenes, scenes_at_once=1, express=(0, 1), strength=0, any_model=True)

    @cutting()  # a scene in another chunk would not see the subject
    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        """Draw each scene, with `prompt` as the subject. One scene's outputs stay together."""
        checked_pictures(self, pipe, arguments)
        subject = prompt_of(self, pipe, arguments)
        if not (self.any_model or (hasattr(pipe, "unet") and clip_streams(pipe, family_in(pipe)))):
            raise ModelError(
                f"Story is made for UNets that read CLIP, such as SDXL. In {type(pipe).__name__} "
                "the scenes may mix. Load such a model, or give any_model=true.",
                field="Story.any_model",
            )
        generate = from_one_noise(pipe, arguments)
        build_prompt = functools.partial(StoryPrompt.of, subject, processors=processors)
        size = self._fitting_window(pipe, generate, build_prompt)
        story_prompts = [build_prompt(*self._window(n, size)) for n in range(len(self.scenes))]
        stacks = stacks_for([each.plain for each in story_prompts], processors)

        keys = SubjectKeys()
        if self.strength:
            with attach(pipe, _Portrait(keys=keys)):
                generate(build_prompt([], 0).plain, output_type="latent")
        pictures: list[Any] = []
        with collecting(processors):
            for story_prompt, stack in zip(story_prompts, stacks, strict=True):
                with attach(
                    pipe, _Scene(story=self, story_prompt=story_prompt, keys=keys), *stack
                ) as run:
                    pictures.extend(generate(story_prompt.prompt))
        report = run.report()
        own, *others = report.entries
        note = f"each prompt holds {size} of {len(self.scenes)} scenes; the table is of the last"
        own = dataclasses.replace(own, processor="Story", notes=(note, *own.notes))
        return WorkflowOutput(pictures, Report((*others, own), report.speed))

    def _window(self, scene: int, size: int) -> tuple[Sequence[str], int]:
        """Choose `size` scenes to share one prompt; return them and the index of `scene` in them.

        If not all scenes fit, the choice starts at `scene` and wraps around.
        """
        if size == len(self.scenes):
            return self.scenes, scene
        return (self.scenes * 2)[scene : scene + size], 0

    def _fitting_window(
        self, pipe: Pipeline, generate: Generate, build_prompt: Callable[..., StoryPrompt]
    ) -> int:
        """Return how many scenes fit in one prompt, by having the pipeline encode each."""
        size = min(self.scenes_at_once, len(self.scenes))
        for scene in range(len(self.scenes)):
            story_prompt = build_prompt((self.scenes * 2)[scene : scene + size], 0)
            size = min(
                map(story_prompt.whole_scenes, tokenized_by(pipe, generate, story_prompt.plain))
            )
            if not size:
                raise PromptError(
                    f"The text encoder has no room for the prompt and {self.scenes[scene]!r}. "
                    "Shorten either."
                )
            if size == len(self.scenes):
                break
        return size


def decorrelated(text: Tensor, scenes: Sequence[list[int]], amount: float) -> Tensor:
    """Make the scenes' mean embeddings orthogonal, keeping their norms, after DeCorStory.

    `text` is (tokens, channels), and `scenes` holds the token positions of each scene.
    """
    text, basis = text.clone(), text[:0]
    for tokens in scenes:
        mean = text[tokens].mean(0)
        residual = mean - basis.T @ (basis @ mean)
        if residual.norm() > 1e-6 * mean.norm():  # or else the earlier scenes span it
            direction = residual / residual.norm()
            text[tokens] += amount * (mean.norm() * direction - mean)
            basis = torch.cat([basis, direction[None]])
    return text


def reweighted(text: Tensor, tokens: list[int], exponent: float, factor: float) -> Tensor:
    """Return `text` with these tokens' singular values σ set to factor · σ · exp(exponent · σ)."""
    if (exponent, factor) == (0, 1):
        return text
    u, sigma, vh = torch.linalg.svd(text[tokens], full_matrices=False)
    if exponent * sigma[0] > math.log(LARGEST_GAIN):
        raise SettingError(
            f"This text encoder's embeddings have a singular value of {sigma[0]:.0f}, which an "
            f"exponent of {exponent} would multiply by over {LARGEST_GAIN}. Lower the first number "
            f"of `express` to about {0.5 / sigma[0]:.1g}."
        )
    text = text.clone()
    text[tokens] = u * (factor * sigma * (exponent * sigma).exp()) @ vh
    return text
