"""Stories: a picture for each of several scenes, all with the same subject."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import PositiveInt

from diffattn.core.attach import attach
from diffattn.errors import PromptError
from diffattn.extend import Processor, Report, Workflow, WorkflowOutput
from diffattn.prompts.chunking import cutting
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import check_classic
from diffattn.workflows.series import (
    Generate,
    Texts,
    collecting,
    from_one_noise,
    prompt_of,
    stacks_for,
)
from diffattn.workflows.story.processors import StorySettings, SubjectKeys, _Portrait, _Scene
from diffattn.workflows.story.story_prompt import StoryPrompt, tokenized_by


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

    def __init__(self, scenes: Sequence[str], **settings: Any) -> None:
        settings["scenes"] = scenes
        super().__init__(**settings)

    def baseline(self) -> "Story":
        """A shared seed alone: each picture's prompt is the subject and its own scene."""
        return Story(self.scenes, scenes_at_once=1, express=(0, 1), strength=0)

    @cutting()  # a scene in another chunk would not see the subject
    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        """`prompt` is the subject. Several outputs for each scene come one after another."""
        check_classic(self, pipe)
        self.check_pictures(arguments.pop("image", None), arguments.pop("mask", None))
        subject = prompt_of(self, pipe, arguments)
        generate = from_one_noise(pipe, arguments)
        told = functools.partial(StoryPrompt.of, subject, processors=processors)
        size = self._fitting_window(pipe, generate, told)
        story_prompts = [told(*self._window(n, size)) for n in range(len(self.scenes))]
        stacks = stacks_for([each.plain for each in story_prompts], processors)

        keys = SubjectKeys()
        if self.strength:
            with attach(pipe, _Portrait(keys=keys)):
                generate(told([], 0).plain, output_type="latent")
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
        """The scenes in one picture's prompt, and the place of its own among them."""
        if size == len(self.scenes):
            return self.scenes, scene
        return (self.scenes * 2)[scene : scene + size], 0

    def _fitting_window(
        self, pipe: Pipeline, generate: Generate, told: Callable[..., StoryPrompt]
    ) -> int:
        """Only the pipeline knows its templates and limits, so it is asked to encode each one."""
        size = min(self.scenes_at_once, len(self.scenes))
        for scene in range(len(self.scenes)):
            story_prompt = told((self.scenes * 2)[scene : scene + size], 0)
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
