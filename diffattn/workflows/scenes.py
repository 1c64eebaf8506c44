"""Helpers for workflows that call the pipeline once for each of several scenes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, StringConstraints

from diffattn import compat
from diffattn.errors import ModelError, PromptError, suggest
from diffattn.extend import OneOrMore, Processor, Workflow
from diffattn.families import family_in
from diffattn.processors.analysis.observer import Observer
from diffattn.prompts.words import Marked, occurrences
from diffattn.protocols import Pipeline

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[tuple[Text, ...], Field(min_length=1), OneOrMore]
Generate = Callable[..., Any]  # from a prompt, and changes to the call, to the outputs
OTHER_TEXTS = ("prompt_2", "prompt_3", "prompt_embeds")


def prompt_of(workflow: Workflow, pipe: Pipeline, arguments: dict[str, Any]) -> str:
    """Remove `prompt` from `arguments` and return it: the text with which every scene begins.

    Raise unless the model reads text and the call has exactly one non-empty prompt.
    """
    name, family = type(workflow).__name__, family_in(pipe)
    if not family.text:
        raise ModelError(f"{name} needs a model that reads text. {family.limits}")
    prompt = arguments.pop("prompt", None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise PromptError(f'{name} needs one `prompt` that describes its subject, such as "a fox".')
    if other := next((key for key in OTHER_TEXTS if arguments.get(key) is not None), None):
        raise PromptError(f"{name} writes each picture's text itself. Leave out `{other}`.")
    return prompt.strip()


def generator_in(arguments: dict[str, Any]) -> Any:
    """Return the call's generator, or else a new one that is seeded from the global one."""
    return arguments.get("generator") or torch.Generator().manual_seed(
        int(torch.randint(2**62, ()))
    )


def from_one_noise(pipe: Pipeline, arguments: dict[str, Any]) -> Generate:
    """Return a function that calls the pipeline with a prompt, always from the same noise."""
    generator = generator_in(arguments)
    device = compat.execution_device(pipe)

    def generate(prompt: str, **changes: Any) -> Any:
        own = {"prompt": prompt, "generator": copy.deepcopy(generator), "return_dict": False}
        # Some samplers draw from the global generator.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return pipe(**{"output_type": "pil", **arguments, **own, **changes})[0]

    return generate


def plain_text(prompt: str, processors: Sequence[Processor]) -> str:
    """Return a prompt without the markup that these processors read."""
    return functools.reduce(lambda text, each: each.rewrite(text).text, processors, prompt)


def require_somewhere(word: str, prompts: Sequence[str]) -> None:
    if not any(occurrences(word, Marked(prompt)) for prompt in prompts):
        known = " ".join(prompts).lower().split()
        raise PromptError(f"{word!r} is not in the story. {suggest(word, known)}")


def stacks_for(prompts: Sequence[str], processors: Sequence[Processor]) -> list[list[Processor]]:
    """Return, for each prompt, the observers and the processors whose words all occur in it."""
    stacks: list[list[Processor]] = [[] for _ in prompts]
    for processor in processors:
        words = [word for word in processor.required_words() if isinstance(word, str)]
        for word in words:
            require_somewhere(word, prompts)
        for stack, prompt in zip(stacks, prompts, strict=True):
            lacking = [word for word in words if not occurrences(word, Marked(prompt))]
            if not lacking or isinstance(processor, Observer):
                stack.append(processor)
            elif lacking != words:
                raise PromptError(
                    f"The prompt {prompt!r} has some of {type(processor).__name__}'s words and not "
                    f"{lacking[0]!r}. Give each scene's words a processor of their own."
                )
    return stacks


@contextlib.contextmanager
def collecting(processors: Sequence[Processor]) -> Iterator[None]:
    """Make the observers among these processors keep the maps of every generation in the block."""
    with contextlib.ExitStack() as blocks:
        for observer in (each for each in processors if isinstance(each, Observer)):
            blocks.enter_context(observer.collecting())
        yield
