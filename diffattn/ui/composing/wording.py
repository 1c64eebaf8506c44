"""The library's messages in the page's own words, and the control that each belongs beside."""

import re
from collections.abc import Iterator, Mapping

from diffattn.errors import DiffAttnError, PromptError
from diffattn.recipe import catalogue
from diffattn.ui.composing.composition import Reading, Remark
from diffattn.ui.composing.controls import controls_of

# Messages quote what the user wrote, or a command to run, and those stay as they are.
_QUOTED = re.compile(r"""((?<!\w)(?:'[^'\n]*'|"[^"\n]*"|`diffattn [^`]*`)(?!\w))""")
_NAME = re.compile(
    r"`(?P<ticked>\w+)=?`|(?<![\w-])--(?P<flag>[a-z-]+)(?![\w-]| at launch)"
    r"|(?<![\w./-])(?P<bare>[a-z]+(?:_[a-z]+)+|fps)(?![\w/]|\.\w)"
)
_MODEL_CLASS = re.compile(r"\b(?:[Tt]h(?:e|is) )?[A-Z]\w+(?:Pipeline|Model)\b")
_GRAMMAR = re.compile(
    r'(?<=[Gg]ive )emphasis grammar="(\w+)"(?:, as in --use emphasis:grammar=\w+)?'
)
# Advice that a visitor cannot follow.
_ELSEWHERE = re.compile(
    r" It looks for .* in the working folder.*|, or in Python with \S+\(.*?\)| \(--no-emphasis\)"
)
# What pipelines and flags call some settings.
_OTHER_NAMES = {
    "num_inference_steps": "steps",
    "num_frames": "frames",
    "guidance_scale": "guidance",
    "true_cfg_scale": "true_cfg",
    "negative_prompt": "negative",
    "lora": "loras",
    "part": "parts",
    "arg": "args",
    "embedding": "embeddings",
}
_SIGNS = {"quantise": "quantize", **dict.fromkeys(("width", "height", "resolution"), "size")}


def worded(text: str, labels: Mapping[str, str]) -> str:
    def label(match: re.Match[str]) -> str:
        name = match[match.lastgroup or 0].replace("-", "_")
        known = labels.get(name) or labels.get(_OTHER_NAMES.get(name, ""))
        if known:
            return f"“{known}”"
        return name.replace("_", " ") if match["ticked"] else match[0]

    def model(match: re.Match[str]) -> str:
        is_first = not match.start() or match.string[: match.start()].endswith(". ")
        return "This model" if is_first else "this model"

    text = _GRAMMAR.sub(r"an Emphasis card the grammar \1", _ELSEWHERE.sub("", text))
    parts = _QUOTED.split(text)
    parts[::2] = [_MODEL_CLASS.sub(model, _NAME.sub(label, each)) for each in parts[::2]]
    return "".join(parts)


def reworded(remark: Remark, reading: Reading) -> Remark:
    """Where it advises another grammar, with a button for that."""
    grammars = {f"Read it as {x} does": {"grammar": x} for x in _GRAMMAR.findall(remark.text)}
    text = worded(remark.text, labels_of(reading, remark.at))
    return Remark(remark.at, text, {**grammars, **remark.offers})


def labels_of(reading: Reading, at: str = "") -> dict[str, str]:
    """Of all controls. Where a card and the form share a name, the one at this address counts."""
    kinds, cards = catalogue.all_classes(), reading.composition.cards
    labels: dict[str, str] = {}
    for card in (each for each in cards if each.kind in kinds):
        labels |= {each.name: each.label for each in controls_of(kinds[card.kind])}
    of_form = {name: each.label for name, each in reading.form.controls.items()}
    return of_form | labels if at and at not in of_form else labels | of_form


def placed(error: DiffAttnError, reading: Reading) -> Remark:
    """Beside the control that it speaks of, if it can be told which."""
    usual = "prompt" if isinstance(error, PromptError) else ""
    at, fields = next(_places(str(error), reading), usual), reading.composition.fields
    is_optional = at not in ("prompt", "model") and isinstance(fields.get(at), str)
    return Remark(at, str(error), {"Clear it": {at: ""}} if is_optional and fields[at] else {})


def _places(text: str, reading: Reading) -> Iterator[str]:
    """Addresses, the likeliest first."""
    parts, fields = _QUOTED.split(text), reading.composition.fields
    own, quoted = " ".join(parts[::2]), [each[1:-1] for each in parts[1::2]]
    words = re.findall(r"\w+", own)
    names = [x[x.lastgroup or 0].replace("-", "_") for x in _NAME.finditer(own)]
    named = [
        x for word in dict.fromkeys(words) for x in reading.composition.cards if x.kind == word
    ]
    for card in named:
        if len(named) == 1:  # a clash of two is no one setting's fault
            given = (*names, *re.findall(r"(\w+)=", own))
            yield from (card.address(name) for name in given if name in card.values)
    for card in named or reading.composition.cards:
        for name, shown in card.values.items():
            if quoted and quoted[0] and isinstance(shown, str) and quoted[0] in shown:
                yield card.address(name)
    aliases = _OTHER_NAMES | _SIGNS
    lower = ("scheduler" if word.endswith("Scheduler") else word.lower() for word in words)
    mentioned = [aliases.get(word, word) for word in lower]
    filled = [
        name
        for name in mentioned
        if name not in ("prompt", "model") and fields.get(name) not in (None, "", [], True, False)
    ]
    yield from (card.id for card in named)
    yield from filled
    yield from (aliases.get(name, name) for name in names if aliases.get(name, name) in fields)
    for name, shown in fields.items():
        if quoted and quoted[0] and isinstance(shown, str) and quoted[0] in shown:
            yield name
