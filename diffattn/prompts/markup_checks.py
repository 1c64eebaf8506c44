"""Finding mistyped weights and other tools' markup in a prompt, before a grammar reads it.

A backslash before the sign that was found makes it text.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from diffattn.errors import PromptError

Grammar = Literal["explicit", "a1111", "compel"]

# A prompt in which this finds nothing is plain text in every grammar. It starts with one class of
# characters, which is what makes the search fast.
SIGN = (
    r"[()\[\]{}<>\\（）:：+_AN–—-](?<!A(?!ND|DD))(?<!N(?!egative prompt:))(?<!_(?!_))"
    r"(?<![+-](?=\w))(?:(?<=[:：])\s*+\S?)?"
)
_LETTER = r"[^\W\d_]"
_ENDS_WORD = r"(?![\w+-])"
_USE_GRAMMAR = 'Give emphasis grammar="{0}", as in --use emphasis:grammar={0}'
USE_A1111 = _USE_GRAMMAR.format("a1111")
_USE_LORA = "Use --lora or load_lora_weights"
_ONE_WEIGHT = "Give each weight its own brackets, as in (red:1.4) (blue:0.5)"


class _Foreign(NamedTuple):
    before: str  # a pattern of no width
    pattern: str
    what: str
    remedy: str
    grammars: tuple[Grammar, ...] = ("explicit", "a1111", "compel")  # that refuse it


_FOREIGN = [
    _Foreign("", r"<(?i:lora|lyco|hypernet):[^<>]*+>", "a LoRA tag", _USE_LORA),
    _Foreign(
        "",
        r"<(?:embed|embedding|wildcard|random|preset|segment|region):[^<>]*+>",
        "a tag of SwarmUI",
        "Write out the words that it stands for",
    ),
    _Foreign(
        "",
        r"""\{(?!\s*+["'])[^{}|]*+\|[^{}]*+\}""",
        "a random choice of Dynamic Prompts",
        "Choose one, or give each its own row in a batch",
    ),
    _Foreign(
        "",
        rf"""\{{(?!\s*+["'])(?=[^{{}}]*?{_LETTER})[^{{}}]*+\}}""",  # JSON is left alone
        "a template's placeholder or NovelAI's emphasis",
        "Fill it in, or write a weight as (red:1.05)",
    ),
    _Foreign(
        r"(?<!\w)",
        rf"__(?=[\d/*]*+{_LETTER})[\w/*.-]{{1,200}}?__(?!\w)",
        "a wildcard of Dynamic Prompts",
        "Write out the words that it stands for",
    ),
    _Foreign(
        r"(?<=\b[Ee]mbedding)",
        r":\w",
        "ComfyUI's way to name an embedding",
        "Load it with --embedding, and write its name alone",
    ),
    _Foreign(
        r"(?<!\S)",
        r"(?:--[A-Za-z][\w-]*+|[–—](?:ar|v|niji|stylize|seed|steps))(?![^\s=])",
        "an option",
        "Give it as a setting outside the prompt, or in a batch as a column",
    ),
    _Foreign("", "Negative prompt:", "a second prompt", "Give what follows as --negative"),
    _Foreign(
        r"(?<!\w)",
        r"ADD(?:COL|ROW|BASE|COMM)\b",
        "a keyword of Regional Prompter",
        "See `diffattn list` for a prompt in each region",
    ),
    _Foreign(
        r"(?<=[\w)])",
        rf":\\*+:(?!\\*+{_LETTER})(?![\s\d.]*+\])",  # neither std::map nor [from::when]
        "a weight of Midjourney or NovelAI",
        "Write it as (red:1.4)",
    ),
    _Foreign(rf"(?<={_LETTER}{{2}})", r"[;=] ?\d?\.\d++\)", "a mistyped weight", "Write a colon"),
    *(
        _Foreign(
            before,
            pattern,
            "a weight in the compel grammar",
            _USE_GRAMMAR.format("compel"),
            ("explicit", "a1111"),
        )
        for before, pattern in [
            (rf"(?<={_LETTER}{{2}})", rf"(?:\++|--+){_ENDS_WORD}"),  # C++ and 18+ are words
            (r"(?<=\w\))", rf"[+-]++{_ENDS_WORD}|\d*+\.\d"),
        ]
    ),
    _Foreign(
        "",
        r"\(\([^():]++\)\)|\[\[[^\[\]]++\]\]",
        "a weight in the a1111 grammar",
        USE_A1111,
        ("explicit", "compel"),
    ),
    _Foreign(r"(?<!\w)", r"AND\b", "prompt composition", "Write it in lower case", ("a1111",)),
    _Foreign("", r"\.blend\(", "compel's blending", "Write one prompt", ("compel",)),
    _Foreign(r"(?<=\))", r"\.and\(", "compel's conjunction", "Join them with BREAK", ("compel",)),
    _Foreign("", r"\.swap\(", "compel's swapping", "Use `diffattn edit`", ("compel",)),
    _Foreign(r"(?<!\w)", r"(?:with|use)Lora\(", "compel's LoRA call", _USE_LORA, ("compel",)),
]

_OWN = (
    r"(?<!\w)\d++[:：](?!\d[.,]\d++\s*+[)）])"  # a ratio or a time of day
    r"|(?<!\\)\\*+(?:(?P<bracket>[(（)）\[\]{}])"
    r"|(?P<colon>[:：])(?P<gap>\s*+)(?P<number>[+-]?(?=[.,．]?\d)\d*+(?:[.,．，。]\d++)*+)"
    r"(?=(?P<close>\s*+[)）])?))"
)
_WORD_END = re.compile(rf"(?:{_LETTER}{{2}}|[)）\u3040-\u9fff])\Z")
_WEIGHT_SIZED = re.compile(r"[+-]?\d?(?:[.,．，。]\d\d?)?")
_GOES_ON = re.compile(r"(?!x\b)[\w/]|\\*+:")
# What follows a number in brackets that are prose, as in (height: 1.8 m) or (cats: 2, dogs).
_REST = r"(?:[^():]|:(?!\s*+[\d.]++\s*+\))){0,200}+[)）]"
_AFTER_DECIMAL, _AFTER_WHOLE = re.compile(rf"\s++{_LETTER}{_REST}"), re.compile(_REST)
_SQUARE_END = re.compile(r"\s*+\]")


class _Finding(NamedTuple):
    at: int  # the place of its sign, after any backslashes
    refusal: tuple[str, str] | None = None  # what it is, and what to do instead
    edits: tuple[tuple[int, int, str], ...] = ()  # start, stop and text, by which it is mended


def screened(prompt: str, grammar: Grammar) -> str:
    """Return the prompt with near misses of (text:weight), such as a decimal comma, corrected.

    Raises for unsupported markup. If a backslash escapes it, only the backslash is removed.
    """
    edits: list[tuple[int, int, str]] = []
    for at, refusal, fixes in _findings(prompt, grammar):
        if prompt[at - 1 : at] == "\\":
            edits.append((at - 1, at, ""))
        elif refusal:
            raise unsupported(prompt, at, *refusal)
        else:
            edits += fixes
    return _edited(prompt, edits)


def escaped(prompt: str, grammar: Grammar, keep: str | None = None) -> str:
    """Return the prompt with mistyped weights and unsupported markup escaped by backslashes.

    Markup that starts with `keep` is left as it is.
    """
    places = (x.at for x in _findings(prompt, grammar))
    edits = [(at, at, "\\") for at in places if not (keep and prompt.startswith(keep, at))]
    return _edited(prompt, edits)


def unsupported(prompt: str, at: int, what: str, remedy: str) -> PromptError:
    """Return the error for unsupported markup that starts at index `at` of the prompt."""
    words = re.findall(r"\S{0,40}\Z", prompt[max(0, at - 40) : at])[0]
    words += re.findall(r"[:：]?\s?\S{1,40}", prompt[at : at + 42])[0]
    return PromptError(
        f"'{words}' is {what}, which is not read here. {remedy}. To keep it as text, put a "
        f"backslash before the '{prompt[at]}', or turn emphasis off (--no-emphasis)."
    )


def _edited(prompt: str, edits: list[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, stop, text in sorted(edits):
        pieces += [prompt[done:start], text]
        done = stop
    return "".join([*pieces, prompt[done:]])


@functools.cache
def _scanner(grammar: Grammar) -> re.Pattern[str]:
    """Return the regex for suspect markup. It consumes only the opening sign, as markup nests."""
    foreign = "|".join(
        rf"{each.before}\\*+(?={each.pattern})(?P<foreign{n}>.)"
        for n, each in enumerate(_FOREIGN)
        if grammar in each.grammars
    )
    return re.compile(rf"(?=[^a-tx-z ])(?:(?<!\\)(?:{foreign})|{_OWN})")


def _findings(prompt: str, grammar: Grammar) -> Iterator[_Finding]:
    opened: list[int | None] = []  # the places of round brackets; None for an escaped one
    squares = 0
    for token in _scanner(grammar).finditer(prompt):
        sign, last, is_escaped = token[0][-1], token.end() - 1, token[0][0] == "\\"
        if (name := token.lastgroup or "").startswith("foreign"):
            foreign = _FOREIGN[int(name.removeprefix("foreign"))]
            yield _Finding(last, (foreign.what, foreign.remedy))
            is_escaped = False  # the backslash was for the markup, and not for its bracket
        elif token["colon"]:
            is_schedule = squares and grammar != "compel" and _SQUARE_END.match(prompt, last + 1)
            if not is_schedule and (found := _weight_finding(token, opened, grammar)):
                yield found
        elif is_escaped and (sign in "{}" or (sign in "[]" and grammar != "a1111")):
            yield _Finding(last)  # people escape both ends
        if sign in "(（":
            opened.append(None if is_escaped and sign == "(" else last)
        elif sign in ")）" and opened and not (is_escaped and opened[-1] is not None):
            opened.pop()
        elif sign in "[]":
            squares = max(0, squares + (1 if sign == "[" else -1))


def _weight_finding(
    token: re.Match[str], opened: list[int | None], grammar: Grammar
) -> _Finding | None:
    """Return a refusal or a fix for a ":number" match, or None if it is prose or a valid weight."""
    prompt, at, end, number = token.string, token.start("colon"), token.end(), token["number"]
    start = opened[-1] if opened else None
    if opened and start is None:
        return None
    if start is not None and token["close"]:
        stop = token.end("close")
        if grammar == "compel":
            return _Finding(at, ("a weight in the a1111 grammar", USE_A1111))
        if re.search(r"[,，]\d{3}", number):
            return _Finding(at, ("a number with an unclear comma", "Write a weight with a point"))
        plain = re.sub("[,。]", ".", unicodedata.normalize("NFKC", prompt[at:stop]))
        if plain.count(".") > 1 or (plain == prompt[at:stop] and prompt[start] == "("):
            return None
        return _Finding(at, edits=((start, start + 1, "("), (at, stop, plain)))
    if not _WEIGHT_SIZED.fullmatch(number) or _GOES_ON.match(prompt, end):
        is_percentage = start is not None and not token["gap"] and prompt[end : end + 2] == "%)"
        return _Finding(at, ("a percentage", "Write 150% as 1.5")) if is_percentage else None
    is_whole = number.lstrip("+-").isdigit()
    if start is None:
        follows_word = _WORD_END.search(prompt[max(0, token.start() - 2) : token.start()])
        is_weight = follows_word and (token["close"] or not (token["gap"] or is_whole))
        return _Finding(at, ("a weight without brackets", _ONE_WEIGHT)) if is_weight else None
    is_spaced = token["gap"] or token["colon"] == "："
    if is_spaced and (_AFTER_WHOLE if is_whole else _AFTER_DECIMAL).match(prompt, end):
        return None
    return _Finding(at, ("a weight with no closing bracket after it", _ONE_WEIGHT))
