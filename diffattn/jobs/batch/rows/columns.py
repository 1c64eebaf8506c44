"""Mapping a prompt file's columns to settings, and parsing their cells and sweeps."""

import difflib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from diffattn.errors import SettingError, suggest
from diffattn.recipe import a1111, diffusers_features, documents, limits, registry
from diffattn.recipe.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from diffattn.recipe.model import Recipe

# The values that each setting takes in turn. All but a sweep's have one.
Choices = dict[str, Sequence[Any]]

WHOLE = ("seed", "steps", "frames", "fps", "width", "height")
NUMBERS = (*WHOLE, "guidance", "true_cfg", "strength")
_SETTINGS = [
    name for name in (*Recipe.model_fields, "width", "height") if name not in ("version", "tuned")
]
_CLIP_SKIP = f"args.{a1111.CLIP_SKIP}"
_SECOND_PROMPTS = [f"{x}prompt_{n}" for x in ("", "negative_") for n in (2, 3)]
_OTHER_NAMES = {
    "prompt": "prompts positiveprompt",
    "negative": "negativeprompt negprompt",
    "seed": "seeds",
    "steps": "numinferencesteps numsteps inferencesteps",
    "size": "resolution",
    "frames": "numframes",
    "guidance": "guidancescale cfg cfgscale",
    "true_cfg": "truecfgscale",
    "mask": "maskimage",
    "loras": "lora",
    "parts": "part",
    "args": "arg",
    "scheduler": "sampler samplername",
    "strength": "denoise denoising denoisingstrength",
    "control": "controlimage",
    "reference": "ipadapterimage",
    "embeddings": "embedding",
    "processors": "processor use",
    _CLIP_SKIP: "clipskip",
    "filename": "outputfilename outputfile outputname",
    "schedule": "scheduletype",  # such as Karras, which goes with a sampler
}
_BY_NAME = {
    name: setting
    for setting in (*_SETTINGS, "sweep", "metadata", "filename", _CLIP_SKIP, "schedule")
    for name in (setting.replace("_", ""), *_OTHER_NAMES.get(setting, "").split())
    if name != "schedule"
} | {name.replace("_", ""): f"args.{name}" for name in _SECOND_PROMPTS}
# A column that is a letter away from one of these is a slip, unless it is a word of its own.
_OFTEN_MISTYPED = (
    *("prompt", "negative", "negativeprompt", "seed", "steps", "guidance", "guidancescale"),
    *("cfgscale", "strength", "width", "height", "size", "frames", "scheduler", "sampler"),
    *("processors", "filename", "clipskip"),
)
_WORDS = ("speed", "weight", "sample", "samples", "schedule", "frame", "step")
_SPACINGS = ("karras", "exponential", "beta")
_USUAL_SPACINGS = ("normal", "uniform")
# What some system forbids in a file's name, or reads as a place or as a device.
_NOT_IN_A_NAME = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*]|^[-.]|[. ]$|^(?=(?:con|prn|aux|nul|(?:com|lpt)\d)(?:\.|$))',
    re.IGNORECASE,
)
_NAME_BYTES = 150  # of 255, with room for what is added
_PROMPT_IF_NO_OTHER = ("text", "caption", "positive")

_DECIMAL_COMMA = re.compile(r"-?\d*,\d+")
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,30})(?:[.,]00?)?")
_SCIENTIFIC = re.compile(r"([0-9])[.,]?([0-9]{0,30})[eE]\+([0-9]{1,2})")
_RANGE = re.compile(r"([0-9]{1,30})\s*(?:-|–|\.\.)\s*([0-9]{1,30})")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _dotted(name: str) -> str:
    """Turn NAME:key, as the command line writes it, into NAME.key."""
    return re.sub("[:.]", ".", name.strip(), count=1)


def setting_of(name: str) -> str | None:
    """Return the recipe's key or the METHOD.key that a column names, or None."""
    processor, dot, key = _dotted(name).partition(".")
    if not dot:
        return _BY_NAME.get(_plain(name))
    if _plain(processor) in ("arg", "args"):
        return f"args.{key}"
    is_known = _plain(processor) in ("workflow", *map(str.lower, registry.all_classes()))
    return f"{_plain(processor)}.{key.lower()}" if is_known else None


def names_a_prompt(names: Sequence[str]) -> bool:
    return any(
        _BY_NAME.get(name) == "prompt" or name in _PROMPT_IF_NO_OTHER for name in map(_plain, names)
    )


def settings_of(names: Sequence[Any]) -> list[str | None]:
    """Return the setting of each column, with None for a column of metadata."""
    settings = [setting_of(str(name)) for name in names]
    plain = [_plain(str(name)) for name in names]
    if "prompt" not in settings and (others := [n for n in _PROMPT_IF_NO_OTHER if n in plain]):
        settings[plain.index(others[0])] = "prompt"
    if "scheduler" in plain and settings.count("scheduler") > 1:  # beside a sampler, as in ComfyUI
        settings[plain.index("scheduler")] = "schedule"
    return settings


def near_setting(name: str) -> str | None:
    """Return the setting whose name is closest to an unknown one, if any is close."""
    near = difflib.get_close_matches(_plain(name), _BY_NAME, n=1, cutoff=0.75)
    return _BY_NAME[near[0]] if near else None


def _meant_by(name: str) -> str | None:
    """Return the setting that this name clearly misspells, or None."""
    for known in _OFTEN_MISTYPED if (plain := _plain(name)).isalpha() else ():
        if plain not in _WORDS and abs(len(plain) - len(known)) <= 1:
            is_near = difflib.SequenceMatcher(None, plain, known).ratio() > 0.8
            if is_near or sorted(plain) == sorted(known):
                return _BY_NAME[known]
    return None


@functools.lru_cache(maxsize=256)
def checked_settings(names: tuple[Any, ...]) -> list[str | None]:
    limits.check(len(names), limits.COLUMNS, "columns", "Remove some")
    settings = settings_of(names)
    seen: dict[str, Any] = {}
    for name, setting in zip(names, settings, strict=True):
        if setting in seen:
            raise SettingError(f"{seen[setting]!r} and {name!r} both give the {setting}. Keep one.")
        if setting:
            seen[setting] = name
        elif (meant := _meant_by(str(name))) and meant not in settings:
            raise SettingError(
                f"{name!r} is no setting. Did you mean {meant!r}? To keep it as metadata, name it "
                f"'my {name}'."
            )
    return settings


def read_cells(cells: Mapping[Any, Any]) -> tuple[Choices, dict[str, Any]]:
    """Split a row's cells into the values of its settings and its metadata."""
    choices: Choices = {}
    metadata: dict[str, Any] = {}
    sweep: Choices = {}
    schedules: dict[str, Any] = {}
    for setting, (name, value) in zip(checked_settings(tuple(cells)), cells.items(), strict=True):
        if isinstance(value, str):
            value = value.strip()
        if value is None or value == "":
            continue
        if setting == "metadata" and isinstance(value, dict):
            metadata |= value
        elif setting in (None, "metadata"):
            metadata[str(name).strip()] = value
        elif setting == "sweep":
            sweep = read_sweep(value)
        elif setting == "schedule":
            schedules[str(name).strip()] = value
        else:
            listed = isinstance(value, list) and setting in NUMBERS
            choices[setting] = _each(setting, value) if listed else _values(setting, value)
            choices |= _cfg_mark(name)
    for name, schedule in schedules.items():
        if str(schedule).lower() in _SPACINGS and "scheduler" in choices:
            choices["scheduler"] = [f"{choices['scheduler'][0]} {schedule}"]
        elif str(schedule).lower() not in _USUAL_SPACINGS:
            metadata[name] = schedule
    return _with_size(choices | sweep), metadata


def read_sweep(sweep: Any) -> Choices:
    """Parse a sweep from {setting: [values]}, or from texts such as `guidance=2,4`."""
    if isinstance(sweep, str):
        sweep = registry.split(sweep, ";")
    pairs: list[tuple[Any, Any]]
    if isinstance(sweep, list):
        pairs = [str(text).partition("=")[::2] for text in sweep]
    elif isinstance(sweep, dict):
        pairs = [*sweep.items()]
    else:
        raise SettingError(f"{sweep!r} is no sweep. Write one as guidance=2,4.")
    choices: Choices = {}
    for name, values in pairs:
        setting = setting_of(str(name))
        if setting is None and "." in (path := _dotted(str(name))):
            registry.processor_class(path.partition(".")[0])
        if setting is None or setting in ("sweep", "metadata", "schedule"):
            raise SettingError(f"Cannot sweep {name!r}. {suggest(str(name), _SETTINGS, 20)}")
        if setting.endswith("."):
            raise SettingError(f"{name!r} names no setting. Write it as reweight.red=1,2.")
        if setting in choices:
            raise SettingError(f"The {setting} is swept twice. List its values once.")
        if isinstance(values, str):
            values = _swept_values(setting, values)
        elif values is None:
            values = []
        choices[setting] = _each(setting, values if isinstance(values, list) else [values])
        choices |= _cfg_mark(name)
    return _with_size(choices)


def _cfg_mark(name: Any) -> Choices:
    """Return the choice that makes a guidance named `cfg` count as in AUTOMATIC1111, or none."""
    return {f"args.{a1111.CFG}": [True]} if _plain(str(name)) in ("cfg", "cfgscale") else {}


def _swept_values(setting: str, text: str) -> list[str]:
    """Split at the commas between values, and not at those in a value such as deleak:a,b."""
    values: list[str] = []
    for piece in map(str.strip, registry.split(text)):
        if values and ":" in values[-1] and _continues(setting, piece):
            if "=" in values[-1] and re.fullmatch(r"[\d.]+", piece):
                raise SettingError(
                    f"Cannot tell what {piece} is after {values[-1]!r}. Sweep one setting of a "
                    "method by its name, as in reweight.red=2,3."
                )
            values[-1] += f",{piece}"
        else:
            values.append(piece)
    return values


def _continues(setting: str, piece: str) -> bool:
    if setting in ("scheduler", "guider", "cache"):
        return bool(re.match(r"[\w-]+=", piece))
    if setting not in ("processors", "workflow") or re.match(r"[\w-]+:", piece):
        return False
    return _plain(piece) not in ("none", *map(str.lower, registry.all_classes()))


def _each(setting: str, values: list[Any]) -> Sequence[Any]:
    parts = [_values(setting, value) for value in values]
    if not parts:
        raise SettingError(f"The {setting} has no values to sweep. List some, as in 2,4.")
    check_count(sum(map(len, parts)))
    return parts[0] if len(parts) == 1 else [value for part in parts for value in part]


def check_count(jobs: int) -> None:
    limits.check(jobs, limits.JOBS, "jobs", "Sweep fewer values, or split the file")


def _values(setting: str, value: Any) -> Sequence[Any]:
    """Parse a cell into the values that its setting takes. Only a range gives several."""
    if value is None and setting in ("negative", *WHOLE):  # among a sweep's values, for the default
        return [None]
    if setting in ("prompt", "negative"):
        if isinstance(value, list | dict) or value is None:
            raise SettingError(f"The {setting} should be text. Put it in quotes.")
        return [limits.checked_prompt(str(value).lower() if type(value) is bool else str(value))]
    if setting == "filename":
        return [_file_name(str(value))]
    if setting in WHOLE:
        return _whole_numbers(setting, str(value))
    if not isinstance(value, str):
        if isinstance(value, bool) and setting in NUMBERS:
            raise SettingError(f"The {setting} should be a number, not {value}.")
        return [value]
    if setting in ("processors", "loras", "embeddings"):
        return [_listed(value)]
    if setting in ("parts", "args"):
        is_json = value.startswith("{")
        return [documents.parse_json(value) if is_json else registry.split(value, ";\n")]
    if setting == "workflow" and value.startswith("{"):
        return [documents.parse_json(value)]
    if setting.removeprefix("args.") in _SECOND_PROMPTS:
        return [value]
    if _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    if setting in ("args.clip_skip", _CLIP_SKIP):
        return _whole_numbers("clip_skip", value)
    if setting.startswith("args."):
        return [diffusers_features.value_of(value)]
    return [registry.parse_value(value) if "." in setting else value]


def _file_name(text: str) -> str:
    """Turn any text into a file name that is safe and stays in the batch's folder."""
    suffix = next((x for x in (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES) if text.lower().endswith(x)), "")
    stem = text[: len(text) - len(suffix)].encode(errors="replace")[:_NAME_BYTES]
    return (_NOT_IN_A_NAME.sub("_", stem.decode(errors="ignore")) or "_") + suffix


@functools.lru_cache(maxsize=256)
def _whole_numbers(setting: str, text: str) -> Sequence[int]:
    if match := _WHOLE_NUMBER.fullmatch(text):
        first = last = int(match[1])
    elif (match := _RANGE.fullmatch(text)) and int(match[1]) <= int(match[2]):
        first, last = int(match[1]), int(match[2])
        check_count(last - first + 1)
    elif (match := _SCIENTIFIC.fullmatch(text)) and len(match[2]) == int(match[3]):
        first = last = int(match[1] + match[2])
    elif re.fullmatch(r"[\d.,]+e\+\d+", text, re.IGNORECASE):
        raise SettingError(f"The {setting} {text} has lost digits. Format its column as text.")
    else:
        raise SettingError(
            f"The {setting} {text[:40]!r} is no whole number of 0 or more. Write plain digits or a "
            "range such as 1-4, or leave it empty."
        )
    if last >= limits.SEEDS:
        raise SettingError(f"The {setting} {last} is too large. Keep it below 2**64.")
    return range(first, last + 1)


def _listed(text: str) -> Any:
    """Parse a cell with several items, given as JSON or with semicolons between them."""
    if text.lower() == "none":
        return []
    if text.startswith(("[", "{")):
        value = documents.parse_json(text)
        return value if isinstance(value, list) else [value]
    text = re.sub(r"(=\s*\d+),(\d+\s*(?:[,;|\n]|$))", r"\1.\2", text)
    return [each.strip() for each in registry.split(text, ";|\n")]


def _with_size(choices: Choices) -> Choices:
    if "width" not in choices and "height" not in choices:
        return choices
    if "size" in choices or not ("width" in choices and "height" in choices):
        raise SettingError("Give either a size such as 768x512, or both a width and a height.")
    widths, heights = choices.pop("width"), choices.pop("height")
    check_count(len(widths) * len(heights))
    return choices | {"size": [(width, height) for width in widths for height in heights]}
