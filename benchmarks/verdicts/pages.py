"""The results as sentences and tables, which `make reference` writes to the package and manual."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.verdicts import resolution, words
from benchmarks.verdicts.measures import MEASURES, MODELS, NO_VERDICT, NOT_TESTABLE, PLAIN
from benchmarks.verdicts.results import Result, verdict
from diffattn.extend import Workflow
from diffattn.recipe.verdicts import RESEARCH

RECOMMENDED = {
    "Strengthen or suppress words": ["Reweight", "Emphasis", "NAG"],
    "Place subjects and keep them apart": ["DeLeak", "Regions", "RegionalPrompts"],
    "Draw at other sizes": ["HighResolution"],
    "Edit a picture": ["PromptToPrompt", "Inpaint"],
    "Run faster": ["Piecewise"],
    "See where a word went": ["Maps"],
}


class Target(NamedTuple):
    """Says what must hold of some results on demo:flux."""

    text: str
    method: str
    tests: dict[str, Callable[[Result], bool]]  # by claim


def _halves(result: Result) -> bool:
    return result.at_floor > 0 and result.own <= result.at_floor / 2


def _holds(result: Result) -> bool:
    return result.own >= result.at_floor


TARGETS = [
    Target(
        "A weight of 0 removes an object: its colour stays in at most 10% of pictures",
        PLAIN,
        {words.REMAINED: lambda result: result.own <= 10},
    ),
    Target(
        "At least 70% of plain pictures with two objects are right",
        PLAIN,
        {words.RIGHT: lambda result: result.own >= 70},
    ),
    Target(
        "Some prompts really leak: at least 20% of their pictures, on new seeds",
        PLAIN,
        {words.LEAKED: lambda result: result.own >= 20},
    ),
    Target(
        "`DeLeak` halves leaks, without lowering the share of right pictures",
        "DeLeak",
        {words.LEAKED: _halves, words.RIGHT_IF_LEAKY: _holds, words.RIGHT: _holds},
    ),
    Target(
        "`HighResolution` halves duplicates at twice the side",
        "HighResolution",
        {resolution.DUPLICATED: _halves},
    ),
]


def _number(result: Result, value: float) -> str:
    return f"{value:.0f}" if "{}%" in result.claim and value >= 10 else f"{round(value, 1):.3g}"


def _own(result: Result) -> str:
    return result.claim.format(_number(result, result.own))


def _floor(result: Result) -> str:
    return f"{_number(result, result.at_floor)}{'%' * ('{}%' in result.claim)} {result.floor}"


def _interval(result: Result) -> str:
    return f"{result.low:+.1f} to {result.high:+.1f}"


def in_full(result: Result) -> str:
    if not result.floor:
        return f"{_own(result)} ({result.pairs} pairs)"
    return (
        f"{_own(result)}, against {_floor(result)} "
        f"({result.pairs} pairs; 95% interval of the change: {_interval(result)})"
    )


def by_model(method: str, results: Iterable[Result]) -> dict[str, list[Result]]:
    """Return a method's results on each model, with the model that gives its verdict first."""
    found: dict[str, list[Result]] = {each.model: [] for each in MEASURES if each.method == method}
    for each in results:
        if each.method == method:
            found.setdefault(each.model, []).append(each)
    return {model: own for model, own in found.items() if own}


def groups(methods: Iterable[str]) -> dict[str, list[str]]:
    """Return the recommended methods by heading, and last the rest of these."""
    rest = set(methods).difference(*RECOMMENDED.values())
    return RECOMMENDED | {RESEARCH: sorted(rest, key=str.lower)}


def standing(method: str, results: Iterable[Result]) -> str:
    """Return a method's verdict, or the kind of reason for which it has none."""
    if method in NOT_TESTABLE:
        return "not testable on the bundled models"
    if method in NO_VERDICT:
        return "none, as a baseline or a probe"
    return next(map(verdict, by_model(method, results).values()), "not measured")


def summary(method: str, results: Iterable[Result]) -> str:
    """Return one plain sentence on the evidence for a method. A harm comes before a gain."""
    if method in NOT_TESTABLE:
        return f"It is not testable on the bundled models, because {NOT_TESTABLE[method]}."
    if method in NO_VERDICT:
        return f"It gets no verdict, because it is {NO_VERDICT[method]}."
    for model, own in by_model(method, results).items():
        shown = next((each for each in own if each.direction < 0), own[0])
        ending = {1: "", 0: ", which may be chance", -1: ", so it harms"}[shown.direction]
        return f"On {MODELS[model]}, {_own(shown)}, against {_floor(shown)}{ending}."
    return "Its effect has not been measured."


def catalogue(classes: Mapping[str, type], results: Sequence[Result]) -> str:
    """Return the text of diffattn/verdicts.json, from which methods are listed without torch."""
    entries = {
        name: {
            "group": heading,
            "is_workflow": issubclass(classes[name], Workflow),
            "summary": summary(name, results),
            "details": [
                f"Verdict on {MODELS[model]}: {verdict(own)}. There {'; '.join(map(in_full, own))}."
                for model, own in by_model(name, results).items()
            ],
        }
        for heading, names in groups(classes).items()
        for name in names
    }
    return json.dumps(entries, indent=1) + "\n"


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header.split("|"), ["---"] * len(header.split("|")), *rows]
    return "".join(f"|{'|'.join(map(str, line))}|\n" for line in lines)


def _verdict_rows(methods: Iterable[str], results: Sequence[Result]) -> list[list[object]]:
    rows: list[list[object]] = []
    for method in methods:
        for model, own in by_model(method, results).items():
            start = [f"`{method}`", MODELS[model], verdict(own)]
            for each in own:
                rows.append([*start, _own(each), _floor(each), _interval(each), each.pairs])
                start = [""] * 3
    return rows


def targets_table(results: Sequence[Result]) -> str:
    def outcome(target: Target) -> str:
        own = {each.claim: each for each in by_model(target.method, results).get("flux", [])}
        if not own:
            return "not measured"
        return "met" if all(test(own[x]) for x, test in target.tests.items()) else "**missed**"

    return table("Target on demo:flux|Outcome", [(each.text, outcome(each)) for each in TARGETS])


def effects_tables(results: Sequence[Result]) -> list[str]:
    """Return the tables of docs/results/effects.md."""
    recommended = [name for names in RECOMMENDED.values() for name in names]
    research = groups({each.method for each in MEASURES} - {PLAIN})[RESEARCH]
    columns = "Model|Verdict|Result|Floor|Change, 95% interval|Pairs"
    alone = [each for own in by_model(PLAIN, results).values() for each in own]
    return [
        table(f"Recommended method|{columns}", _verdict_rows(recommended, results)),
        table(f"Research method|{columns}", _verdict_rows(research, results)),
        table("Not testable|Because", [(f"`{x}`", why) for x, why in NOT_TESTABLE.items()]),
        table("No verdict|It is", [(f"`{x}`", what) for x, what in NO_VERDICT.items()]),
        table("Model alone|Result|Pairs", [(MODELS[x.model], _own(x), x.pairs) for x in alone]),
        targets_table(results),
    ]
