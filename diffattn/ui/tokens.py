"""Splits a prompt into tokens, chunks and weights for the page, with the tokenizers alone."""

import functools
import json
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffattn.call_defaults import CALL_DEFAULTS
from diffattn.loading.pipeline_interface import interface_of
from diffattn.loading.pipelines import read_spec
from diffattn.loading.sources import load_errors
from diffattn.processors.words.reweight import Reweight
from diffattn.prompts import chunking, markup
from diffattn.prompts.chunking import Token
from diffattn.prompts.words import Marked, occurrences
from diffattn.recipe.emphasis import grammar_of
from diffattn.recipe.model import Recipe

SETTINGS = ("model", "base", "parts", "args", "emphasis", "chunks")  # those that it depends on
_LENGTH = "max_sequence_length"
FEW_WORDS = 50  # a vocabulary of more is not listed
_TOKENIZING = threading.Lock()  # a tokenizer sets its own padding and truncation in each call


class _Reader(NamedTuple):
    name: str
    tokenizer: Any
    length: int | None  # of T5, where the call's default is known


@functools.lru_cache(maxsize=8)
def _readers(model: str, base: str | None, replaced: tuple[tuple[str, str], ...]) -> list[_Reader]:
    spec, readers = read_spec(model, base, dict(replaced)), []
    with load_errors(model):
        usual = {k: x.default for k, x in interface_of(spec.empty_pipeline()).parameters.items()}
        if (path := Path(spec.base_repo.repo, CALL_DEFAULTS)).is_file():
            usual |= json.loads(path.read_text())
        for stream in (each for segment in spec.family.text for each in segment):
            if {stream.encoder, stream.tokenizer} <= spec.components.keys():
                kind = spec.components[stream.encoder].cls.__name__
                name = next((x for x in ("CLIP", "T5") if x in kind), "The text encoder")
                loaded = spec.load(stream.tokenizer)
                length = usual.get(_LENGTH) if isinstance(usual.get(_LENGTH), int) else None
                readers.append(_Reader(name, getattr(loaded, "tokenizer", loaded), length))
    return readers


def describe(recipe: Recipe, text: str, branch: str = "positive") -> list[dict[str, Any]]:
    """Return a dict of a prompt's tokens and weights for each text encoder, without repeats."""
    prompt = markup.parse(text, grammar_of(recipe)) if recipe.emphasis else Marked(text)
    weights, described = _weights(recipe, prompt, branch), []
    readers = _readers(recipe.model, recipe.base, tuple(recipe.parts.items()))
    has_clip = any(each.name == "CLIP" for each in readers)
    read = (chunking.with_breaks(prompt) if recipe.chunks and has_clip else prompt).text
    with _TOKENIZING:
        for reader in readers:
            kept, cut = _split(reader, recipe, read)
            view = {
                "encoder": reader.name,
                "chunks": [_words(each, read, weights) for each in kept],
                "cut": _words(cut, read, weights),
                "is_scheduled": prompt.at is not None,
            }
            described += [view] * (view not in described)
    return described


def few_words(recipe: Recipe) -> list[str]:
    """List the whole words of a model's tokenizers, or return [] if they have many."""
    readers = _readers(recipe.model, recipe.base, tuple(recipe.parts.items()))
    if any(len(each.tokenizer) > 20 * FEW_WORDS for each in readers):
        return []
    with _TOKENIZING:
        entries = " ".join(entry for each in readers for entry in each.tokenizer.get_vocab())
    found = {*re.findall(r"(?<=▁)[a-z]{2,}|[a-z]{2,}(?=</w>)", entries)}
    # A byte-pair vocabulary also holds the endings from which it builds its words.
    words = [word for word in found if not any(x.endswith(word) for x in found - {word})]
    return sorted(words) if len(words) <= FEW_WORDS else []


def _split(reader: _Reader, recipe: Recipe, text: str) -> tuple[list[list[Token]], list[Token]]:
    """Return a text's tokens in chunks, and the tokens that are cut off."""
    tokenizer, length = reader.tokenizer, recipe.args.get(_LENGTH, reader.length)
    if reader.name == "CLIP" and recipe.chunks:
        return chunking.chunked(tokenizer, text), []
    read = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    found = [Token(n, *x) for n, x in zip(read["input_ids"], read["offset_mapping"], strict=True)]
    if reader.name == "CLIP":
        room = tokenizer.model_max_length - 2
    elif reader.name == "T5" and isinstance(length, int):
        room = max(0, length - 1)
    else:  # a language model's template takes a share that only its pipeline knows
        room = len(found)
    return [found[:room]], found[room:]


def _weights(recipe: Recipe, prompt: Marked, branch: str) -> list[float]:
    """Return the weight of each character of a prompt, from its markup and any Reweight."""
    weights, spans = [1.0] * len(prompt.text), list(prompt.spans)
    for each in recipe.processors:
        if isinstance(each, Reweight) and each.branch in (branch, "both"):
            named = ((word, x) for word, x in each.weights.items() if isinstance(word, str))
            spans += [s._replace(weight=x) for word, x in named for s in occurrences(word, prompt)]
    for start, stop, factor in spans:
        weights[start:stop] = [weight * factor for weight in weights[start:stop]]
    return weights


def _words(tokens: Sequence[Token], text: str, weights: Sequence[float]) -> list[dict[str, Any]]:
    """Group tokens into words, each with its weight. A character of several tokens shows once."""
    words: list[dict[str, Any]] = []
    end = 0
    for _, start, stop in tokens:
        piece, weight = text[max(start, end) : stop], float(f"{weights[max(stop, 1) - 1]:.3g}")
        is_new = not words or start > end or piece[:1].isspace() or weight != words[-1]["weight"]
        if is_new and not (words and words[-1]["tokens"] == [""]):  # T5's lone space
            words.append({"tokens": []})
        words[-1]["tokens"].append(piece.strip())
        words[-1]["weight"], end = weight, stop
    return words
