import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from diffattn.errors import PromptError
from diffattn.extend import Call, Evaluation, OneOrMore, Pass, Processor
from diffattn.processors.guidance.noise_scores import by_kind, on_finest_grid, subject_maps
from diffattn.prompts.words import Marked, occurrences
from diffattn.workflows.editing.background import background, self_attention
from diffattn.workflows.editing.inversion import Inversion, Inverted, shifted
from diffattn.workflows.editing.prompt_to_prompt import Iterations, PromptToPrompt
from diffattn.workflows.editing.vocabulary import Vocabulary

# For each loss, λ, β and α: it counts λ-fold, and is small enough below β · exp(−progress / α).
LOSSES = {"balance": (1.0, 0.3, 0.5), "overlap": (0.05, 0.9, 0.5), "background": (0.05, 0.7, 1.0)}


class DPL(PromptToPrompt):
    """Edit your picture, after learning embeddings that keep each subject's attention on itself.

    In each step the subjects' embeddings are tuned until their maps are strong, apart and off the
    background. After Dynamic Prompt Learning (Wang et al., 2023, arXiv 2309.15664).
    """

    needs = ("image",)

    subjects: Annotated[
        tuple[Annotated[str, Field(pattern=r"\S")], ...], Field(min_length=1), OneOrMore
    ]
    """The prompt's word or phrase for each thing in the picture."""
    iterations: Iterations = 21
    """The most updates of their embeddings in each step."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.05
    """How far an embedding moves in one update, relative to its size."""
    null_text: Iterations = 51
    """With an `image`: updates of the negative prompt in each step, by null-text inversion."""

    def baseline(self) -> "DPL":
        """The same edit with inversion alone."""
        return self.model_copy(update={"iterations": 0})

    def _inversion(self, image: Image.Image, prompt: str) -> Processor:
        for subject in self.subjects:
            if not occurrences(subject, Marked(prompt)):
                raise PromptError(f"The subject {subject!r} is not in the prompt of the picture.")
        names = ("subjects", "iterations", "rate", "null_text", "layers")
        return PromptLearning(image=image, **{name: getattr(self, name) for name in names})


@dataclass
class _State(Inverted):
    vocabulary: Vocabulary | None = None
    background: Tensor | None = None  # (rows, 1, places)


class PromptLearning(Inversion):
    subjects: tuple[str, ...]
    iterations: int
    rate: float

    usual_depth: ClassVar[tuple[float, float]] = (4 / 16, 10 / 16)  # 16 × 16 in Stable Diffusion

    def required_words(self) -> Sequence[str]:
        return self.subjects

    def start(self) -> _State:
        return _State()

    def with_prompts(self, now: Evaluation) -> Pass:
        if not self.iterations:
            return now.inputs
        state, inputs = now.state, self.sources(now, now.inputs, "positive")
        if state.vocabulary is None:
            state.vocabulary = Vocabulary(now, self.subjects)
            state.background = self._background(now, inputs)
        weights, heights, spans = now.latents.new_tensor([*LOSSES.values()]).T
        enough = heights * (-now.step / now.steps / spans).exp()
        adam = torch.optim.Adam(state.vocabulary.offsets, self.rate)
        change = state.vocabulary.change(now)
        for _ in range(self.iterations):
            with now.gradients():
                free = change.requires_grad_()
                losses = self._losses(now, shifted(inputs, "positive", free[:1]))
                if (losses < enough).all():
                    break
                (gradient,) = now.gradient(weights @ losses, free)
            state.vocabulary.backward(now, gradient)
            adam.step()
            change = state.vocabulary.change(now)
        for name, loss in zip(LOSSES, losses.detach(), strict=True):
            now.log.measure(f"{name} loss", loss)
        return shifted(now.inputs, "positive", change.detach())

    def _losses(self, now: Evaluation, inputs: Pass) -> Tensor:
        with_text, _ = _calls(now, inputs)
        plain, sharp, _ = subject_maps(with_text, self.subjects)
        balance = 1 - sharp.flatten(2).amax(2).amin(1)
        maps, count = F.normalize(plain.flatten(2), dim=2), len(self.subjects)
        overlap = (maps @ maps.mT).triu(1).sum((1, 2)) / max(1, math.comb(count, 2))
        behind = (maps * F.normalize(now.state.background, dim=2)).sum(2).mean(1)
        return torch.stack([balance, overlap, behind]).mean(1)

    def _background(self, now: Evaluation, inputs: Pass) -> Tensor:
        maps: Any = 0
        features: Any = 0
        for index, latents in enumerate(self.path(now)[:-1]):
            with_text, with_itself = _calls(now, inputs.at(index).with_latents(latents))
            maps = maps + subject_maps(with_text, self.subjects)[0].flatten(2)
            features = features + self_attention(with_itself) if with_itself else None
        rows = [None] * len(maps) if features is None else features
        return torch.stack([*map(background, maps, rows)])[:, None]


def _calls(now: Evaluation, inputs: Pass) -> tuple[list[Call], list[Call]]:
    """Those in which the picture attends to the text and to itself, on the finest grid."""
    calls: list[Call] = []
    now.watch(inputs, calls.append)
    return by_kind(on_finest_grid(calls, "DPL"))
