"""Importing jobs from AUTOMATIC1111 and Forge: their pictures' text and their prompts' tags."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from diffattn.errors import SettingError
from diffattn.prompts.markup_checks import escaped
from diffattn.recipe import limits
from diffattn.recipe.model import Recipe

EMPHASIS = "emphasis:grammar=a1111,weighting=a1111"
# Among a recipe's `args`. What it is in diffusers depends on the model, which is known only later.
CLIP_SKIP = "a1111_clip_skip"
CFG = "a1111_cfg"  # likewise; it says that the recipe's guidance is a CFG scale of that tool
SETTINGS_LINE = re.compile(r"^ *Steps: \d+, (?=[A-Z][\w ]{0,40}: ).*", re.MULTILINE)
_NEGATIVE = re.compile(r"^ *Negative prompt:", re.MULTILINE)
# A value with commas is in quotes or, from some sites, in brackets.
_PAIR = re.compile(r'([^:,]*+):? *((?:"(?:[^"\\]|\\.)*+"?|\[[^\]]*+\]?|\{[^}]*+\}?|[^,])*+),? *')
_TAG = re.compile(r"<(lora|lyco|hypernet):([^<>:]*+)([^<>]*+)>")
_NUMBER = re.compile(r"-?(?:\d{1,9}(?:\.\d*)?|\.\d+)")
_SETTINGS = {"Steps": "steps", "Seed": "seed", "Size": "size", "CFG scale": "guidance"}
_WITHOUT_EFFECT = re.compile(
    r"(Version|User|Created Date|.* hash(es)?|Hashes): .*|Clip skip: 1|Emphasis: Original"
)
_CODE = re.compile(rb"\A(?:UNICODE\0|ASCII\0{3}|JIS\0{5}|\0{8})", re.IGNORECASE)
_SHOWN = 30


class Imported(NamedTuple):
    """The settings that were read from another tool, and what could not be carried over."""

    settings: dict[str, Any]
    left_out: list[str]

    def notice(self, source: str) -> str:
        """Return the warning that says how the imported job differs from the original."""
        text = f"{source} is from AUTOMATIC1111 or Forge, and its picture will not be identical."
        if self.left_out:
            shown = [x if len(x) <= 60 else f"{x[:59]}…" for x in self.left_out[:_SHOWN]]
            more = f" and {len(self.left_out) - _SHOWN} more" * (len(self.left_out) > _SHOWN)
            text += f" Not carried over: {'; '.join(shown)}{more}."
        text += " Choose the model yourself."
        if loras := self.settings.get("loras"):
            names = ", ".join(each["name"] for each in loras[:_SHOWN])
            text += f" It looks for {names} in the working folder: --lora names others, or none."
        return text


def text_in(picture: Image.Image) -> str | None:
    """Return the parameters from a PNG's text, a JPEG's comment or an EXIF comment."""
    exif, tag = picture.getexif(), ExifTags.Base.UserComment
    comments = (exif.get_ifd(ExifTags.IFD.Exif).get(tag), exif.get(tag))
    found = (picture.info.get("parameters"), *comments, picture.info.get("comment"))
    return next((text for x in found for text in _readings(x) if is_parameters(text)), None)


def _readings(comment: Any) -> list[str]:
    """Decode an EXIF comment in each likely way, since its header gives no byte order."""
    if isinstance(comment, str):
        if not _CODE.match(comment[:8].encode(errors="replace")):
            return [comment]
        comment = comment.encode("latin-1", "replace")  # as Pillow had decoded it
    if not isinstance(comment, bytes):
        return []
    body = _CODE.sub(b"", comment)
    return [body.decode(each, "replace") for each in ("utf-16-be", "utf-16-le", "utf-8")]


def is_parameters(text: str) -> bool:
    """Say whether a text has the `Steps: ...` line that AUTOMATIC1111 writes."""
    return bool(SETTINGS_LINE.search(text))


def parse_parameters(text: str) -> Imported:
    """Parse a prompt, an optional `Negative prompt:` line and a `Steps: 20, ...` line."""
    text = text.replace("\r\n", "\n").replace("\ufeff", "").rstrip("\0")
    line, *others = SETTINGS_LINE.finditer(text)
    if others:
        raise SettingError("It holds the settings of several pictures. Keep one.")
    limits.check(len(line[0]), limits.PROMPT_CHARACTERS * 50, "characters of settings", "Trim it")
    prompt, *negative = _NEGATIVE.split(text[: line.start()], maxsplit=1)
    settings, left_out = prompts(prompt, "".join(negative))
    for name in settings.keys() & {"prompt", "negative"}:  # other markup was only text there
        settings[name] = escaped(settings[name], "a1111", keep="AND")
    settings["processors"] = [EMPHASIS]
    pairs = {key.strip(): value.strip() for key, value in _PAIR.findall(line[0]) if key.strip()}
    names = _SETTINGS
    if "Distilled CFG Scale" in pairs:  # FLUX in Forge, whose `CFG scale` is the true one
        names = names | {"Distilled CFG Scale": "guidance", "CFG scale": "true_cfg"}
    for key, name in names.items():
        if key in pairs and (value := _valid(name, pairs[key])) is not None:
            settings[name] = value
            del pairs[key]
    if settings.get("true_cfg", settings.get("guidance", 2)) <= 1 and settings.pop("negative", ""):
        left_out.append("the negative prompt, which has no effect at that CFG scale")
    args: dict[str, Any] = {CFG: True} if names["CFG scale"] in settings else {}
    if re.fullmatch(r"[2-9]|1[0-2]", pairs.get("Clip skip", "")):
        args[CLIP_SKIP] = int(pairs.pop("Clip skip"))
    settings |= {"args": args} if args else {}
    settings |= _sampler(pairs)
    unused = (f"{key}: {value}" for key, value in pairs.items())
    left_out += [each for each in unused if not _WITHOUT_EFFECT.fullmatch(each)]
    left_out += [each.strip() for each in text[line.end() :].split("\n") if each.strip()]
    return Imported(settings, left_out)


def prompts(prompt: str, negative: str = "") -> Imported:
    """Return the prompts without <lora:...> and similar tags, and the LoRAs that those name."""
    loras, left_out = [], [tag[0] for tag in _TAG.finditer(limits.checked_prompt(negative))]
    for tag in _TAG.finditer(limits.checked_prompt(prompt)):
        # The bare name, so that no picture can name a path or a repository to load from.
        name = re.split(r"[/\\]", tag[2])[-1].strip().removesuffix(".safetensors")
        scale, *further = tag[3].removeprefix(":").split(":")
        is_number = _NUMBER.fullmatch(scale := scale.strip() or "1")
        if tag[1] == "hypernet" or not name:
            left_out.append(tag[0])
            continue
        loras.append({"name": f"{name}.safetensors", "scale": float(scale) if is_number else 1.0})
        if further or not is_number:
            left_out.append(f"the finer weights of {tag[0]}")
    settings = {"negative": _TAG.sub("", negative).strip(), "loras": loras}
    given = {key: value for key, value in settings.items() if value}
    return Imported({"prompt": _TAG.sub("", prompt).strip(), **given}, left_out)


def _valid(name: str, text: str) -> Any:
    """Return a setting's parsed value, or None if a recipe would refuse the text."""
    with contextlib.suppress(SettingError):
        return getattr(Recipe.from_settings({name: text}), name)
    return None


def _sampler(pairs: dict[str, str]) -> Mapping[str, str]:
    """Translate AUTOMATIC1111's sampler into {"scheduler": name}, or {} if it is unknown.

    The entries that were translated are removed from `pairs`, the parsed `key: value` parameters.
    """
    sampler, schedule = pairs.get("Sampler", ""), pairs.get("Schedule type", "")
    if not sampler or ":" in sampler:
        return {}
    # There, DPM samplers choose a schedule of their own.
    is_plain = schedule == "Uniform" or (schedule == "Automatic" and "DPM" not in sampler)
    for name in [sampler] if is_plain else [f"{sampler} {schedule}".strip(), sampler]:
        if ":" not in name and _valid("scheduler", name):
            del pairs["Sampler"]
            if is_plain or name != sampler:
                del pairs["Schedule type"]
            return {"scheduler": name}
    return {}
