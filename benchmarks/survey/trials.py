"""Three things to try on a denoiser, and what came of each."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import diffattn
from benchmarks.survey.denoisers import Specimen, build
from diffattn.extend import Call, Edit, Output, Processor
from diffattn.families import family_of

WORKS = "works"
UNBUILT = "refused: not built"
WORD = 3  # a token that is not padding in any row
ROUNDING = 1e-4  # relative


class Finding(NamedTuple):
    """Each trial is WORKS, or "refused: " and the reason, or "WRONG: " and the fault."""

    denoiser: str
    medium: str
    is_described: bool
    neutral: str
    words: str
    piecewise: str
    has_exact_text: bool  # under Piecewise; true also where there is no text


class Neutral(Processor):
    """Has every call computed by diffattn, with no edit."""

    def edits(self, call: Call) -> Iterator[Edit]:
        yield Output(lambda _, again: torch.cat([p @ again.values for _, p in again.chunks()], 2))


def finding(cls: type) -> Finding:
    name, is_described = cls.__name__, not family_of(cls).is_guess
    try:
        specimen = build(cls)
    except LookupError:
        return Finding(name, "other", is_described, UNBUILT, UNBUILT, UNBUILT, False)
    sparse = diffattn.Piecewise(0.25, min_tokens=0, warmup_steps=0, warmup_layers=0, block_size=2)
    processors = Neutral(), diffattn.Reweight({WORD: 8}), sparse
    neutral, words, piecewise = (_tried(specimen, each) for each in processors)
    # Where the text could not be placed, it is not known to be exact.
    has_exact_text = piecewise == WORKS and (words == WORKS or not specimen.reads_text)
    return Finding(name, specimen.medium, is_described, neutral, words, piecewise, has_exact_text)


def _tried(specimen: Specimen, processor: Processor) -> str:
    plain = predicted(specimen)
    try:
        with warnings.catch_warnings(), diffattn.attach(specimen.model, processor) as attachment:
            warnings.simplefilter("ignore")
            edited = predicted(specimen)
    except diffattn.DiffAttnError as error:
        return f"refused: {str(error).partition('. ')[0]}"
    if not attachment.report().entries[0].layers:
        return "WRONG: it did nothing"
    if not torch.equal(predicted(specimen), plain):
        return "WRONG: it left the model changed"
    change = (edited - plain).norm() / plain.norm()
    is_right = change < ROUNDING if isinstance(processor, Neutral) else change > 0
    return WORKS if is_right else f"WRONG: the output changed by {change:.1e}"


@torch.no_grad()
def predicted(specimen: Specimen, **changes: Any) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = specimen.model(**specimen.inputs | changes)
    while not isinstance(output, torch.Tensor):
        output = output[0]
    return output
