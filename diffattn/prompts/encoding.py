"""Finding the tokens of a word, for every text encoder of a pipeline."""

import contextlib
import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from diffattn import compat
from diffattn.errors import PromptError, error_field, suggest
from diffattn.families.base import Family
from diffattn.families.streams import Arguments, Branch, Request, Stream
from diffattn.hooks import around, before_forward
from diffattn.prompts.chunking import chunked, clip_streams
from diffattn.prompts.tokens import (
    PLACEHOLDER,
    EncoderPlacement,
    Phrase,
    TokenIds,
    TokenizedPrompt,
    prepared,
    tokenize,
)
from diffattn.prompts.tracing import Tracer
from diffattn.prompts.words import Mark, Marked, Weighting, occurrences
from diffattn.protocols import Pipeline

LONGEST_WINDOW = 4096  # for tokenizers that state no limit
PROMPT_ARGUMENT = re.compile(r"(negative_)?prompt(_\d)?")
_PREFIX: dict[Branch, str] = {"positive": "", "negative": "negative_"}
_FIELD: dict[Branch, str] = {"positive": "prompt", "negative": "negative"}  # of errors


def _branch_of(argument: str) -> Branch:
    return "negative" if argument.startswith("negative") else "positive"


class Prompts:
    """Holds the prompts of one pipeline call, and finds words among their encoded tokens."""

    def __init__(
        self,
        pipe: Pipeline,
        family: Family,
        arguments: dict[str, Any],
        rewrite: Callable[[str], Marked],
    ) -> None:
        """Parse the prompts, and replace them in `arguments` by their text without markup.

        Text that comes with embeddings only tells where the words lie, and is taken out.
        """
        self.request, self._family, self._rewrite = Request(pipe, arguments), family, rewrite
        self._arguments = arguments
        is_traced = any(x.is_traced(self.request) for segment in family.text for x in segment)
        self.segments = [
            [x for x in segment if is_traced or getattr(pipe, x.tokenizer, None) is not None]
            for segment in family.text
        ]
        self._streams = [stream for segment in self.segments for stream in segment]
        self._received: dict[str, list[TokenIds]] = defaultdict(list)  # by encoder
        self._tokenized: dict[tuple[Branch, int], list[TokenizedPrompt]] = {}
        self.given: dict[str, list[Marked]] = {}
        for name, value in arguments.items():
            if PROMPT_ARGUMENT.fullmatch(name) and isinstance(value, str | list):
                texts = [value] if isinstance(value, str) else value
                with error_field(_FIELD[_branch_of(name)]):
                    self.given[name] = self._parsed(texts)
                clean = [prompt.text for prompt in self.given[name]]
                arguments[name] = clean[0] if isinstance(value, str) else clean
                if family.text and self._embeddings(_branch_of(name)):
                    arguments[name] = None
        self.count = len(self.given.get("prompt", ()))  # 0 where only embeddings were given
        copies = [n for name, n in arguments.items() if re.fullmatch(r"num_\w+_per_prompt", name)]
        self.outputs = (self._embeddings("positive") or self.count) * ((copies or [1])[0] or 1)
        sources = itertools.product(_PREFIX, range(self.count))
        own = {source: self.prompt(*source) for source in sources}
        self.tracer = Tracer(pipe, own) if is_traced else None

    def _parsed(self, texts: Sequence[str | Marked]) -> list[Marked]:
        return [x if isinstance(x, Marked) else self._rewrite(x).mapped(self._fit) for x in texts]

    def _fit(self, prompt: Marked) -> Marked:
        if prompt.is_for_clip and not clip_streams(self.request.pipe, self._family):
            return prompt.changed(weighting="attention")
        return prompt

    @functools.cached_property
    def weighting(self) -> Weighting:
        """Return what the weights in these prompts act on."""
        return next((x.weighting for texts in self.given.values() for x in texts), "attention")

    def encoders(self) -> set[str]:
        names = {stream.encoder for stream in self._streams}
        return {name for name in names if getattr(self.request.pipe, name, None) is not None}

    def others(self, texts: Sequence[str | Marked], **more: Sequence[Marked]) -> "Prompts":
        """Return the Prompts of the same call, had it been given these texts and no others."""
        arguments = {
            name: None if re.search(r"prompt(_\d|_embeds)?$|attention_mask$", name) else value
            for name, value in self.request.arguments.items()
            if not name.endswith("_per_prompt")
        }
        arguments |= {"prompt": self._parsed(texts), **more}
        return Prompts(self.request.pipe, self._family, arguments, self._rewrite)

    def at(self, step: int, steps: int) -> "Prompts":
        """Return the Prompts of this step, with schedules such as [cat:dog:0.5] resolved."""
        if not any(each.at for texts in self.given.values() for each in texts):
            return self
        if self.given.keys() - {"prompt", "negative_prompt"} or any(map(self._embeddings, _PREFIX)):
            raise PromptError(
                "A prompt that changes with the step cannot go with second prompts or embeddings. "
                "Give only `prompt` and `negative_prompt`.",
                field="prompt",
            )
        now = {}
        for name, texts in self.given.items():
            with error_field(_FIELD[_branch_of(name)]):
                now[name] = [x.at(step, steps) if x.at else x for x in texts]
        return self.others(now.pop("prompt"), **now)

    def texts(self) -> Hashable:
        """Return a cache key for these prompts, made of their texts and weights."""
        return tuple(sorted((k, tuple(v)) for k, v in self.given.items()))

    def prompt(self, branch: Branch, index: int) -> Marked:
        return self._prompt(Stream(), branch, index)

    def encoded(self, texts: Sequence[str] | None = None, branch: Branch = "positive") -> Arguments:
        """Encode these prompts, or `texts`, and return the denoiser's inputs for them."""
        pipe, given = self.request
        request = Request(pipe, {**given, "prompt": texts or given["prompt"]})
        # Offloading expects each model to run once, and would keep encoders beside the denoiser.
        compat.offload_models(pipe)
        with self.recording():
            arguments = self._family.encode_text(request, branch)
        compat.offload_models(pipe)
        if self.tracer:
            self.tracer.follow(arguments[self._family.text_input])
        return arguments

    def chunk_count(self, streams: Sequence[Stream]) -> int:
        """Return how many CLIP-length chunks the longest prompt takes in these text encoders."""
        request, counts = self.request, [1]
        branches = [*_PREFIX][: 1 + self._family.is_guided(request)]
        for stream, branch, n in itertools.product(streams, branches, range(self.count)):
            text = prepared(self._prompt(stream, branch, n).text, stream, request, branch)
            with error_field(_FIELD[branch]):
                counts.append(len(chunked(getattr(request.pipe, stream.tokenizer), text)))
        return max(counts)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Within this context, record the token ids that the text encoders are given."""
        with contextlib.ExitStack() as hooks:
            if self.tracer:
                hooks.enter_context(self.tracer.recording())
            for name in () if self.tracer else self.encoders():
                record = functools.partial(self._record, name)
                encoder = getattr(self.request.pipe, name)
                hooks.enter_context(before_forward(encoder, record, is_first=True))
            if "image" in self.request.arguments and hasattr(self.request.pipe, "encode_prompt"):
                hooks.enter_context(around(self.request.pipe, "encode_prompt", self._keep_image))
            yield

    def _keep_image(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep the pictures that the encoder reads with the words, as the pipeline resized them."""
        self._arguments["encoder_image"] = kwargs.get("image")
        return encode(*args, **kwargs)

    def _record(self, encoder: str, module: Any, args: Any, kwargs: Any) -> None:
        if (ids := args[0] if args else kwargs.get("input_ids")) is not None:
            mask = kwargs.get("attention_mask")
            padding = [0] * len(ids) if mask is None else mask.int().argmax(1).tolist()
            self._received[encoder] += map(TokenIds, ids.tolist(), padding)

    def marks(self, branches: Sequence[Branch]) -> list[Mark]:
        prompts = [
            self._prompt(stream, branch, index)
            for stream in self._streams
            for branch in branches
            for index in range(self.count)
        ]
        return list(dict.fromkeys(mark for prompt in prompts for mark in prompt.marks()))

    @functools.cached_property
    def all_marks(self) -> list[Mark]:
        return self.marks([*_PREFIX])

    def require_marks_are_read(self) -> None:
        """Raise if a weight stands in a prompt argument whose words never reach attention."""
        for name, prompts in self.given.items():
            branch = _branch_of(name)
            read = [self._prompt(x, branch, n) for x in self._streams for n in range(self.count)]
            lost = [x for x in prompts if x.spans and not any(y.spans for y in read)]
            if lost and self._streams:
                raise PromptError(
                    f"The weight of {lost[0].marks()[0].text!r} in `{name}` would do nothing: "
                    f"this model attends to `{self._attended(branch)}`. Put it there.",
                    field=_FIELD[branch],
                )

    def require_marks(self, branches: Sequence[Branch]) -> None:
        """Raise if a weighted phrase, such as (cat:1.3), of these branches is not encoded."""
        for branch in branches:
            with error_field(_FIELD[branch]):
                for mark in self.marks([branch]):
                    self.require(mark, branches)

    def _attended(self, branch: Branch) -> str:
        """Return the name of a prompt argument, such as "prompt_2", whose words reach attention."""
        return _PREFIX[branch] + self._streams[-1].argument_in(self.request)

    def positions(self, target: Phrase, branch: Branch, index: int) -> set[int]:
        return set().union(*(each.positions(target) for each in self.tokenized(branch, index)))

    def is_scheduled(self, word: str, branches: Sequence[Branch], steps: int) -> bool:
        """Return whether a prompt schedule of these branches has the word in any step."""
        own = [self.prompt(branch, n) for branch in branches for n in range(self.count)]
        return any(occurrences(word, x.at(n, steps)) for x in own if x.at for n in range(steps))

    def require(self, target: str | Mark, branches: Sequence[Branch]) -> None:
        """Raise unless the word is in a prompt of these branches, and reaches the model."""
        word = target if isinstance(target, str) else target.text
        if not self.count:
            raise PromptError(
                f"Cannot find {word!r}, because the pipeline was given embeddings and no text. "
                "Pass their text as `prompt` too, or name the word by its token positions."
            )
        tokenized = [
            each
            for branch in branches
            for index in range(self.count)
            for each in self.tokenized(branch, index, is_seen=False)
        ]
        if any(encoding.positions(target) & encoding.unknown for encoding in tokenized):
            warnings.warn(
                f"A text encoder does not know some characters of {word!r}, and reads them as "
                "<unk>. Write it in the encoder's own alphabet.",
                stacklevel=2,
            )
        if any(encoding.positions(target) for encoding in tokenized):
            return
        having = [encoding for encoding in tokenized if occurrences(target, encoding.prompt)]
        if limits := [encoding.limit for encoding in having if encoding.is_cut]:
            raise PromptError(
                f"{word!r} was truncated away: the text encoder reads only {max(limits)} tokens. "
                "Move it forward, or shorten the prompt."
            )
        if having:
            raise PromptError(f"The pipeline cleans {word!r} out of the prompt. Use another word.")
        for name, prompts in self.given.items() if self._streams else ():
            branch = _branch_of(name)
            if branch in branches and any(occurrences(target, each) for each in prompts):
                raise PromptError(
                    f"{word!r} is only in `{name}`, and this model attends to "
                    f"`{self._attended(branch)}`. Put it there."
                )
        where = "negative prompt" if list(branches) == ["negative"] else "prompt"
        words = [
            w for encoding in tokenized for w in re.findall(r"\w+", encoding.prompt.text.lower())
        ]
        raise PromptError(f"{word!r} is not in the {where}. {suggest(word, words)}".strip())

    def _embeddings(self, branch: Branch) -> int:
        """Return the batch size of the user's `prompt_embeds` for this guidance branch, or 0."""
        given = self.request.arguments.get(f"{_PREFIX[branch]}prompt_embeds")
        return 0 if given is None else len(given)

    def _prompt(self, stream: Stream, branch: Branch, index: int) -> Marked:
        for name in (
            _PREFIX[branch] + stream.argument_in(self.request),
            _PREFIX[branch] + "prompt",
        ):
            if (prompts := self.given.get(name)) and (len(prompts) > 1 or prompts[0].text):
                return prompts[index % len(prompts)]
        return Marked("")

    def tokenized(self, branch: Branch, index: int, is_seen: bool = True) -> list[TokenizedPrompt]:
        """Return one prompt's token positions, as a TokenizedPrompt for each text encoder.

        With `is_seen=False`, the denoiser need not have received this prompt's embeddings yet.
        """
        if self.tracer:
            return self._traced(self.tracer, branch, index, is_seen)
        if (branch, index) not in self._tokenized:
            tokenized, start = [], 0
            for segment in self.segments:
                length = 0
                for stream in segment:
                    prompt = self._prompt(stream, branch, index)
                    received = self._rows(stream, prompt, branch)
                    length = max([length, *(len(row.ids) for row in received)])
                    if prompt.text and received:
                        encoder = EncoderPlacement(stream, start, self._channels(stream, segment))
                        tokenized.append(tokenize(prompt, encoder, self.request, branch, received))
                start += length
            self._tokenized[branch, index] = tokenized
        return self._tokenized[branch, index]

    def _traced(
        self, tracer: Tracer, branch: Branch, index: int, is_seen: bool
    ) -> list[TokenizedPrompt]:
        if not self.prompt(branch, index).text.strip():
            return []
        if found := tracer.tokenized((branch, index), is_seen):
            return [found]
        cause = "its denoiser is not given the text encoder's own output for the prompt as written"
        raise PromptError(
            f"Cannot tell where words lie in this call of {type(self.request.pipe).__name__}: "
            f"{'it was given embeddings' if self._embeddings(branch) else cause}. Name words by "
            f"their token positions. {self._family.limits}".strip()
        )

    def _channels(self, stream: Stream, segment: Sequence[Stream]) -> slice:
        encoders = [getattr(self.request.pipe, each.encoder, None) for each in segment]
        if len(segment) == 1 or None in encoders:
            return slice(None)
        widths = [encoder.config.hidden_size for encoder in encoders if encoder]
        place = segment.index(stream)
        return slice(sum(widths[:place]), sum(widths[: place + 1]))

    def _rows(self, stream: Stream, prompt: Marked, branch: Branch) -> list[TokenIds]:
        """Return the token ids that the encoder got, or must have got for the user's embeddings."""
        if not self._embeddings(branch):
            is_present = stream.encoder in self.encoders()
            # A row that matches nothing, for an encoder that ran where no hook sees it.
            return self._received[stream.encoder] or [TokenIds([-1], 0)] * is_present
        if not prompt.text:
            return []
        tokenizer = getattr(self.request.pipe, stream.tokenizer)
        if stream.prepare(PLACEHOLDER, self.request, branch) == PLACEHOLDER:
            ids = tokenizer(prepared(prompt.text, stream, self.request, branch)).input_ids
            room = min(tokenizer.model_max_length, LONGEST_WINDOW) - len(ids)
            if room >= 0:
                return [TokenIds(ids + [-1] * room, 0)]
        raise PromptError(
            "Cannot tell where words lie in embeddings of a prompt that is set in a template, or "
            "is longer than the text encoder's window. Name words by their token positions."
        )
