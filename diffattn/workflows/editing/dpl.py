import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from diffattn.core.executor.inputs import fused_attention
from diffattn.errors import PromptError
from diffattn.extend import GRADIENT_MEMORY, Call, Evaluation, OneOrMore, Pass, Processor
from diffattn.hooks import after_forward
from diffattn.processors.guidance.noise_scores import by_kind, on_finest_grid, subject_maps
from diffattn.prompts.tokens import prepared
from diffattn.prompts.words import Marked, occurrences
from diffattn.workflows.editing.inversion import Inversion, Inverted, shifted
from diffattn.workflows.editing.prompt_to_prompt import Iterations, PromptToPrompt

# For each loss, λ, β and α: it counts λ-fold, and is small enough below β · exp(−progress / α).
LOSSES = {"balance": (1.0, 0.3, 0.5), "overlap": (0.05, 0.9, 0.5), "background": (0.05, 0.7, 1.0)}
CLUSTERS, ROUNDS = 5, 20
FOREGROUND = 0.2  # a cluster's mean in a subject's map, which runs to about 1
MOST_PATCHES = 16  # on a side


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
    """The most updates of the subjects' embeddings in each step."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.05
    """How far an embedding moves in one update, relative to its size."""
    null_text: Iterations = 51
    """With an `image`: updates of the negative prompt in each step, by null-text inversion."""

    def baseline(self) -> "DPL":
        """Return the same edit with inversion alone, for comparisons."""
        return self.model_copy(update={"iterations": 0})

    def kept_bytes(self, keys: float, is_unet: bool) -> float:
        return GRADIENT_MEMORY * keys if self.iterations or self.null_text else 0

    def _inversion(self, image: Image.Image, prompt: str) -> Processor:
        for subject in self.subjects:
            if not occurrences(subject, Marked(prompt)):
                raise PromptError(f"The subject {subject!r} is not in the prompt of the picture.")
        names = ("subjects", "iterations", "rate", "null_text", "layers")
        return PromptLearning(image=image, **{name: getattr(self, name) for name in names})


@dataclass
class _State(Inverted):
    embeddings: "WordEmbeddings | None" = None
    background: Tensor | None = None  # (rows, 1, places)


class PromptLearning(Inversion):
    """Inverts a picture, and in each step tunes the embeddings of its subjects' words."""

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
        if state.embeddings is None:
            state.embeddings = WordEmbeddings(now, self.subjects)
            state.background = self._background(now, inputs)
        weights, heights, spans = now.latents.new_tensor([*LOSSES.values()]).T
        enough = heights * (-now.step / now.steps / spans).exp()
        adam = torch.optim.Adam(state.embeddings.offsets, self.rate)
        change = state.embeddings.change(now)
        for _ in range(self.iterations):
            with now.gradients():
                free = change.requires_grad_()
                losses = self._losses(now, shifted(inputs, "positive", free[:1]))
                if (losses < enough).all():
                    break
                (gradient,) = now.gradient(weights @ losses, free)
            state.embeddings.backward(now, gradient)
            adam.step()
            change = state.embeddings.change(now)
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
    """Run an extra denoiser pass; return its cross- and self-attention calls on the finest grid."""
    calls: list[Call] = []
    now.watch(inputs, calls.append)
    return by_kind(on_finest_grid(calls, "DPL"))


class _Offsets(NamedTuple):
    tables: list[Any]  # an encoder's embedding module, and any that are tied to it
    ids: Tensor
    offsets: Tensor  # (ids, channels), relative to the root mean square of each embedding


class WordEmbeddings:
    """Holds trainable offsets to some words' input embeddings, leaving the encoders unchanged."""

    def __init__(self, now: Evaluation, words: Sequence[str]) -> None:
        prompts = now.batch.prompts
        assert prompts is not None
        self._texts = [prompts.given["prompt"][n].changed(spans=()) for n in (0, -1)]
        self._entries = []
        for stream in (each for segment in prompts.segments for each in segment):
            if stream.encoder in prompts.encoders():
                text = prepared(self._texts[0].text, stream, now.request, "positive")
                ids = _ids(getattr(now.pipe, stream.tokenizer), text, words)
                tables = _tables(getattr(now.pipe, stream.encoder))
                offsets = now.latents.new_zeros(len(ids), tables[0].embedding_dim).requires_grad_()
                self._entries.append(_Offsets(tables, offsets.new_tensor(ids).long(), offsets))
        self.offsets = [each.offsets for each in self._entries]
        self._stock = now.encode(self._texts).embeddings.float()

    def change(self, now: Evaluation) -> Tensor:
        """Return how the learned offsets change the encodings of the source and target prompts.

        The result is the difference from the plain encodings: (2, tokens, channels).
        """
        with contextlib.ExitStack() as hooks:
            for each in self._entries:
                hook = functools.partial(_with_offsets, each)
                for table in each.tables:
                    hooks.enter_context(after_forward(table, hook))
            return now.encode(self._texts).embeddings.float() - self._stock

    def backward(self, now: Evaluation, gradient: Tensor) -> None:
        """Backpropagate `gradient`, which is for the result of `change`, into the offsets' `.grad`.

        It runs the text encoders again. An earlier graph would not do, since offloading moves the
        encoders off the device while the denoiser runs.
        """
        with now.gradients():
            gradients = now.gradient((self.change(now) * gradient).sum(), *self.offsets)
        for offsets, each in zip(self.offsets, gradients, strict=True):
            offsets.grad = each


def _tables(encoder: Any) -> list[Any]:
    """Return an encoder's token embedding modules, found by shape since offloading unties them."""
    main = encoder.get_input_embeddings()
    same = (each for each in encoder.modules() if isinstance(each, torch.nn.Embedding))
    return [each for each in same if each.weight.shape == main.weight.shape]


def _ids(tokenizer: Any, text: str, words: Sequence[str]) -> list[int]:
    encoded = getattr(tokenizer, "tokenizer", tokenizer)(text, return_offsets_mapping=True)
    places = [place for word in words for place in occurrences(word, Marked(text))]
    tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return sorted({n for n, (a, b) in tokens for p in places if a < p.stop and p.start < b})


def _with_offsets(entries: _Offsets, args: tuple[Tensor], _: Any, out: Tensor) -> Tensor:
    is_entry = (args[0][..., None].to(entries.ids) == entries.ids).float()
    size = out.float().square().mean(-1, keepdim=True).sqrt()
    return out + (size * (is_entry @ entries.offsets).to(size)).to(out)


def self_attention(calls: Sequence[Call]) -> Tensor:
    """Return how much each picture token attends to each patch of a coarse grid over the picture.

    It is averaged over heads and summed over `calls`: (batch, tokens, patches).
    """
    _, height, width = calls[0].geometry.grid
    y, x = (torch.arange(n) * min(n, MOST_PATCHES) // n for n in (height, width))
    patches = F.one_hot((y[:, None] * min(width, MOST_PATCHES) + x).flatten())

    def of(call: Call) -> Tensor:
        q, k = (each[:, :, call.picture] for each in (call.attention.q, call.attention.k))
        v = patches.to(k).expand(*k.shape[:2], -1, -1)
        return fused_attention(q, k, v, None, call.attention.scale)[0].float().mean(1)

    return sum(map(of, calls[1:]), of(calls[0]))


def background(maps: Tensor, features: Tensor | None) -> Tensor:
    """Return 1 for tokens in clusters that no subject's map, (subjects, tokens), covers.

    Without `features` to cluster by, each token is its own cluster.
    """
    maps = (maps - maps.amin(1, keepdim=True)) / maps.amax(1, keepdim=True)
    if features is not None:
        members = _clusters(features)
        maps = maps @ (members / members.sum(0).clamp(min=1)) @ members.T
    return (maps.amax(0) <= FOREGROUND).float()


def _clusters(points: Tensor) -> Tensor:
    """Cluster `points` by k-means, and return their one-hot membership: (points, clusters)."""
    centres = points[:1]
    while len(centres) < CLUSTERS:
        farthest = torch.cdist(points, centres).amin(1).argmax()
        centres = torch.cat([centres, points[farthest, None]])
    for _ in range(ROUNDS):
        nearest = torch.cdist(points, centres).nan_to_num(math.inf).argmin(1)  # NaN once empty
        members = F.one_hot(nearest, CLUSTERS).to(points)
        centres = (members / members.sum(0)).T @ points
    return members
