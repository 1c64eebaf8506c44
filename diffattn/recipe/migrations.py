"""Converting recipes and manifests of earlier versions. No other code knows of those versions.

Two releases wrote version 1. The second added settings without a new number, so here, and only
for that version, the keys must tell which of them wrote a recipe, or whether a person typed it.
"""

import contextlib
import copy
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from PIL import Image
from pydantic import BaseModel
from pydantic_core import to_json

from diffattn.errors import PromptError, SettingError
from diffattn.images import reading
from diffattn.images.pictures import has_shape, is_distorted, read_mask, read_picture
from diffattn.prompts import markup
from diffattn.prompts.markup_checks import Grammar, escaped

VERSION = 2
Document = dict[str, Any]

# The keys that the recipe of every run had, and those that each of these methods always had.
_OF_A_RUN = {"prompt", "model", "dtype", "loras", "embeddings", "seed", "emphasis", "processors"}
_OF_A_METHOD = {
    "Emphasis": {"during", "branch", "renormalize", "grammar"},
    "JEDI": {"during", "subjects", "rate", "iterations"},
    "RASG": {"during", "mask", "strength"},
    "Inpaint": {"strength", "painta"},
    "Insert": {"strength", "text_strength", "head_strength", "subject"},
    "Story": {"express", "suppress", "strength", "decorrelate", "scenes", "scenes_at_once"},
    "Piecewise": {"during", "warmup_steps", "warmup_layers", "min_tokens", "check_rows"}
    | {"density", "variant", "regroup_every"},
    "DeLeak": {"during", "branch", "subjects", "strength", "image_text", "image_image"}
    | {"mask_threshold", "link_threshold", "exclusive", "gather", "delay"},
    "EntropyScale": {"during", "branch", "form"},
}
# What HighResolution did unasked, and what it did so on models of pictures under 256 pixels.
_RESOLUTION: Document = {"prefer": ["shrink-skip", "dype-ntk", "interleave"], "resize": "nearest"}
_RESOLUTION |= {"shift": "rotary", "entropy": True, "closest_size": False}
_OF_SMALL = _RESOLUTION | {"prefer": ["shrink-skip", "interpolate", "interleave"], "until": 1}
_RENAMED = {"shrink": "shrink-skip", "dype": "dype-ntk"}
# The settings that came later, with the values that do what was done without them.
_SWITCHES = ("advised", "chunks", "tidy_pictures")
_ADDED: dict[str, Document] = {
    "Piecewise": {"refine": False, "adaptive": False},
    "DeLeak": {"preset": "paper"},
    "Emphasis": {"weighting": "attention"},
    **{name: {"accumulate": False} for name in ("JEDI", "RASG", "Inpaint")},
    "Insert": {"any_model": True},
    "Story": {"any_model": True},
    "RegionalPrompts": {"truncate": True},
    "EntropyScale": {"closest_size": False},
    "HighResolution": _RESOLUTION,
}
# The defaults of version 1 that have changed since. A job's name left defaults out.
_OF_SPARSE: Document = {"min_tokens": 4096, "check_rows": 0}
_DEFAULTS: dict[str, Document] = {
    "DeLeak": {"preset": "auto", "smoothing": None, "exclusive": True},
    "Inpaint": {"strength": 0.1},
    "LogQuantize": {"start_token": True},
    **dict.fromkeys(("BlockSparse", "BlockThreshold", "Rectified", "ReHyAt"), _OF_SPARSE),
    **dict.fromkeys(("Rettention", "SLA", "TokenPrune", "TopTheta"), _OF_SPARSE),
    "Piecewise": _OF_SPARSE | {"regroup_every": 4, "adaptive": False},
    "HighResolution": {"resize": "nearest", "entropy": True},
}
# With any other value of these, DeLeak's preset "auto" meant "paper" on every model.
_OF_DELEAKER = {"smoothing": None, "exclusive": True, "gather": [0.01, 0.6], "delay": 0.015}
_NOT_NAMED = {
    "version",
    "prompt",
    "negative",
    "seed",
    "processors",
    "workflow",
    "tuned",
    "fit",
    "levels",
    "strict",
    *_SWITCHES,
}
_PICTURE = re.compile(
    r"^(data:image/|beside:)|\.(png|jpe?g|webp|tiff?|bmp|gif|p[bgpn]m|avif|hei[cf])$", re.IGNORECASE
)
# The settings of built-in methods and pipelines that hold pictures, whose files need no suffix.
_PICTURE_SETTING = re.compile(r"(.*_)?images?|mask|positions")
_WITH_PICTURES = ("image", "mask", "control", "reference", "args", "processors", "workflow")
_REGION_SETTINGS = ("regions", "actors", "masks")  # stored as read, so they are not read again
_LORA_TAG = re.compile(r"(<lora:[^<>]*+>)")
_LEAST_WINDOW = 77  # in tokens, of the text encoders that are not read in chunks
# CLIP makes at least one token of each piece. Without its tokenizer, this many may be over its 75.
_PIECE, _MANY_PIECES = re.compile(r"[a-zA-Z]{1,8}|\S"), 55
_PENDING = "version_1"  # in a manifest's line, what is needed to tell which job it belongs to


def version_of(document: Mapping[str, Any]) -> int:
    """Return the format version that a document states, or the current one if it states none."""
    stated = document.get("version")
    if stated is None:
        return VERSION
    if not (match := re.fullmatch(r"\s*v?([1-9]\d{0,8})(\.0)?\s*", str(stated))):
        raise SettingError(
            f"The version {stated!r} is no whole number. Write `version: {VERSION}`."
        )
    if (version := int(match[1])) > VERSION:
        raise SettingError(
            f"Its version is {version}, and this diffattn reads up to {VERSION}. Upgrade diffattn."
        )
    return version


def recipe(settings: Document, is_of_a_run: bool = False) -> Document:
    """Return a recipe's dictionary in the current format, set to give the same result as before.

    `is_of_a_run` says that it was stored with an output, and so must keep version 1's defaults.
    """
    if version_of(settings) == VERSION:
        return settings | {"version": VERSION}
    settings, listed = dict(settings), settings.get("processors")
    methods: list[Any] = [None]
    if isinstance(listed, list):
        settings["processors"] = methods = [*map(_method, listed)]
    if "workflow" in settings:
        settings["workflow"] = _method(settings["workflow"])
    settings |= _with_old_resolution(settings)
    is_stored = all(isinstance(each, dict) and "during" in each for each in methods)
    if is_of_a_run or (is_stored and settings.keys() >= _OF_A_RUN and settings["dtype"]):
        settings = copy.deepcopy(settings)
        _keep_meaning_of_prompts(settings, nag_read_markup="chunks" in settings)
        settings = dict.fromkeys((*_SWITCHES, "strict"), False) | settings
        if _has_picture({key: settings.get(key) for key in _WITH_PICTURES}):
            # Pictures were stretched, and white was the largest value that their type could hold.
            settings = {"fit": "stretch", "levels": "fixed"} | settings
    return settings | {"version": VERSION}


def _with_old_resolution(recipe: Document) -> Document:
    """Return the changes that keep what a stored HighResolution, or a SecondPass's own, did."""
    workflow = recipe["workflow"] if isinstance(recipe.get("workflow"), dict) else {}
    listed = recipe["processors"] if isinstance(recipe.get("processors"), list) else []

    def then(own: Document, model: Any) -> Document:
        sides = [int(x) for x in re.findall(r"\d{1,9}", str(own.get("trained_size")))]
        is_small = max(sides) < 256 if sides else str(model or "demo:").startswith("demo:")
        stated = {key: value for key, value in own.items() if value is not None}
        if (method := str(own.get("method"))) in _RENAMED:
            stated["method"] = _RENAMED[method]
        return own | (_OF_SMALL if is_small else _RESOLUTION) | stated

    keys, model = {"during", "method", "resize", "entropy"}, recipe.get("model")
    old = [x for x in listed if isinstance(x, dict) and x.get("name") == "HighResolution"]
    if old := [each for each in old if each.keys() >= keys]:
        return {"processors": [then(x, model) if x in old else x for x in listed]}
    if workflow.get("name") == "SecondPass" and "scale" in workflow and "chunks" in recipe:
        return {"workflow": {"resolution": then({}, workflow.get("refiner") or model)} | workflow}
    return {}


def _keep_meaning_of_prompts(recipe: Document, nag_read_markup: bool) -> None:
    """Rewrite a version 1 recipe's prompts in place, so that they keep their effect today.

    Markup that version 1 read as text is escaped, and weights that it ignored are removed.
    `nag_read_markup` says whether the recipe's release parsed markup in NAG's negative prompt.
    """
    processors = [x for x in recipe.get("processors") or () if isinstance(x, dict)]
    args = recipe["args"] if isinstance(recipe.get("args"), dict) else {}
    for each in _named("RegionalPrompts", processors):
        # A token has at least one byte, so shorter prompts cannot have been cut off.
        window = min(int(args.get("max_sequence_length") or _LEAST_WINDOW), _LEAST_WINDOW)
        longest = max((len(text.encode()) for text in each.get("regions", ())), default=0)
        if longest + 2 > window or recipe.get("chunks") is False:
            each["truncate"] = True
    if not recipe.get("emphasis", True):
        return

    emphasis = next(iter(_named("Emphasis", processors)), {})
    found = re.search(r"grammar\W+(a1111|compel)", str(recipe.get("processors")))
    grammar = cast(Grammar, found[1] if found else "explicit")
    texts: list[str] = []

    def as_then(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(as_then, value)]
        if isinstance(value, str):
            texts.append(value := escaped(value, grammar))
        return value

    workflow = recipe["workflow"] if isinstance(recipe.get("workflow"), dict) else {}
    for table, pattern in [
        (recipe, "prompt|negative"),
        (args, r"\w*prompt_\d"),
        (workflow, "scenes|target"),
    ]:
        table.update({k: as_then(x) for k, x in table.items() if re.fullmatch(pattern, k)})
    for each in _named("RegionalPrompts", processors):
        each["regions"] = {
            "".join(x if n % 2 else as_then(x) for n, x in enumerate(_LORA_TAG.split(text))): region
            for text, region in each.get("regions", {}).items()
        }
    for each in _named("NAG", processors):
        typed = each.get("negative", "")
        each["negative"] = as_then(typed) if nag_read_markup else _literal(typed, grammar)
        if emphasis.get("weighting", "attention") == "attention":
            with contextlib.suppress(PromptError):  # it was refused then too
                if (read := markup.parse(each["negative"], grammar)).spans:
                    each["negative"] = _literal(read.text, grammar)
    if emphasis.get("weighting") == "compel" and any(_weakens(x, grammar) for x in texts):
        emphasis["weighting"] = "comfyui"  # the same formula, which takes such weights


def _method(given: Any) -> Any:
    """Return a stored method with the settings that keep its effect, and a typed one as it is."""
    name = str(given.get("name")) if isinstance(given, dict) else ""
    if name not in _OF_A_METHOD or not given.keys() >= _OF_A_METHOD[name]:
        return given
    method = _ADDED[name] | given
    if name == "DeLeak":
        method.setdefault("smoothing", None)  # a saved file leaves out None
        if method["preset"] == "compact":
            del method["smoothing"], method["exclusive"]
        elif any(method[key] != value for key, value in _OF_DELEAKER.items()):
            method["preset"] = "paper"
    return method


def _named(name: str, processors: list[Document]) -> list[Document]:
    return [each for each in processors if each.get("name") == name]


def _literal(text: str, grammar: Grammar) -> str:
    """Return a prompt that this grammar reads as exactly this text, without weights."""
    with contextlib.suppress(PromptError):
        if markup.parse(text, grammar) == (text, ()):
            return text
    signs = r"[()\[\]\\]" if grammar == "a1111" else r"[()]"
    text = escaped(re.sub(signs, r"\\\g<0>", text), grammar)
    return re.sub(r"(?<!\\)\[", r"\\[", text) if grammar == "explicit" else text


def _weakens(text: str, grammar: Grammar) -> bool:
    """Return whether a weight is below 1, or may be so in a later step."""
    try:
        read = markup.parse(text, grammar)
    except PromptError:
        return False
    return bool(read.at) or any(span.weight < 1 for span in read.spans)


def _has_picture(value: Any, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_has_picture(x, str(k)) for k, x in value.items() if k not in _REGION_SETTINGS)
    if isinstance(value, list):
        return any(_has_picture(each, key) for each in value)
    return isinstance(value, str) and bool(
        _PICTURE_SETTING.fullmatch(key) or _PICTURE.search(value)
    )


def tidy_folder(folder: Path) -> None:
    """Remove the hidden files of version 1, one of which lists its user's folders."""
    for pattern in (".diffattn-digests.json", ".diffattn-append.lock", ".diffattn-*.partial"):
        for path in filter(Path.is_file, folder.glob(pattern)):
            path.unlink()


def unlisted_line(path: Path, stored: Document) -> Document | None:
    """Return a manifest entry for a version 1 output that the manifest does not list.

    `stored` is the recipe in the file. Return None unless the file is named like a batch's output.
    """
    if stored.get("version") != 1 or not re.search(r"-\d+-[0-9a-f]{12}$", path.stem):
        return None
    beside = sorted(x.name for x in path.parent.glob(f"{path.stem}.*{path.suffix}"))
    labels = {name[len(path.stem) + 1 : -len(path.suffix)]: name for name in beside}
    later = [labels.pop(x) for x in sorted(filter(str.isdecimal, labels), key=int)]
    maps = {
        x: name for x, name in labels.items() if x not in ("marked", "original") and "." not in x
    }
    shown = {"file": path.name, "seed": stored["seed"], "later": later, "maps": maps}
    return {**shown, "inputs": None, "recipe": stored}


def line(old: Document, folder: Path, stored_in: Callable[[Path], Document]) -> Document | None:
    """Return a version 1 manifest entry in the current format, with "job" left for `claim` to set.

    Return None if its files are missing, or if the recipes that `stored_in` reads from them are
    another job's. No files are hashed.
    """
    then, known = old["recipe"], old.get("inputs") or {}
    names = [old["file"], *old.get("later", ()), *old.get("maps", {}).values()]
    for held in (stored_in(folder / name) for name in names):
        if any(held.get(x) != then.get(x) for x in ("prompt", "seed", "steps", "guidance")):
            return None
    is_first_release = "chunks" not in then
    switches = {name: known.get(name, True) for name in _SWITCHES}
    pending = {
        "name": (old.get("job") or Path(old["file"]).stem)[-12:],
        "texts": f"{then.get('negative')!a}{then['prompt']!a}",
        "filename": known.get("filename"),
        "switches": None if is_first_release or old.get("inputs", {}) is None else switches,
    }
    kept = {key: old[key] for key in ("file", "later", "seed") if old.get(key, []) != []}
    return {
        "version": VERSION,
        **kept,
        "job": None,
        "prompt": (today := recipe(then, is_of_a_run=True))["prompt"],
        "maps": old.get("maps", {}),
        "metadata": old.get("metadata", {}),
        "inputs": known.get("files", {}),
        "recipe": today,
        "files": names + [f"{x}.json" for x in names if (folder / f"{x}.json").exists()],
        _PENDING: pending,
    }


def claim(
    wanted: Any,
    filename: str | None,
    inputs: Mapping[str, tuple[str, list[Path]]],
    lines: Sequence[Document],
    folder: Path,
) -> Document | None:
    """Find the version 1 manifest entry of a job, mark it as claimed, and return it, or None.

    This lets an old folder resume without making anything twice. `wanted` is the job's recipe, and
    `lines` are the entries with its prompt and seed. `inputs` maps each of its inputs to a digest
    and a list of files. A setting that the job leaves out matches version 1's default.
    """
    for each in (x for x in lines if _PENDING in x):
        pending, made = each[_PENDING], folder / each["file"]
        if (
            pending["name"] in _names(wanted, pending["texts"], len(lines))
            and (pending["filename"] == filename or pending["switches"] is None)
            and _has_settings(each, wanted)
            and _reads_alike(each["recipe"], wanted)
            and all(
                each["inputs"][name] == digest if name in each["inputs"] else _is_older(paths, made)
                for name, (digest, paths) in inputs.items()
            )
        ):
            del each[_PENDING]
            return each
    return None


def _is_older(inputs: Sequence[Path], output: Path) -> bool:
    """Say whether the timestamps show that none of `inputs` changed after `output` was written."""
    made = output.stat()
    # Copying keeps a file's mtime and not its ctime, which then says nothing.
    is_copy = made.st_ctime - made.st_mtime > 1
    stats = (each.stat() for each in inputs)
    return all(max(x.st_mtime, 0 if is_copy else x.st_ctime) <= made.st_mtime for x in stats)


def _names(wanted: Any, texts: str, repeats: int) -> Iterator[str]:
    """Yield each hash that version 1 may have put at the end of the file name for `wanted`.

    `texts` is the old entry's negative prompt and prompt. The hash also counted repeats of a row,
    so counts up to a little over `repeats` are tried.
    """
    args = {key: x for key, x in wanted.args.items() if key != "a1111_cfg"}  # from a `cfg` column
    wanted = wanted.model_copy(update={"args": args})
    chosen = wanted.model_dump_json(exclude=_NOT_NAMED, exclude_defaults=True)
    methods = filter(None, (*wanted.processors, wanted.workflow))
    # A job did not have to list Emphasis at its defaults.
    spelt = (x | {""} if "Emphasis{}" in x else x for x in map(_spellings, methods))
    for stack in itertools.product(*spelt):
        # A model's advised negative prompt is in the line, but was not in the name.
        for text in {texts, f"{wanted.negative!a}{wanted.prompt!a}"}:
            for repeat in range(1, repeats + 9):
                named = f"{chosen}[{','.join(filter(None, stack))}]{text}{wanted.seed} {repeat}"
                yield hashlib.sha256(named.encode()).hexdigest()[:12]


def _spellings(method: BaseModel) -> set[str]:
    """Return each text by which a version 1 release may have described `method` in a name's hash.

    There can be several, since the releases left out different default settings.
    """
    name, every = type(method).__name__, method.model_dump(mode="json")
    named, defaults = method.model_dump(mode="json", exclude_defaults=True), _DEFAULTS.get(name, {})
    for key in defaults.keys() & method.model_fields_set:
        named[key] = every[key]
    filled = []
    if name in ("HighResolution", "SecondPass"):  # as `_with_old_resolution` may have left them
        filled = [[*x.items(), ("resolution", x)] for x in (_RESOLUTION, _OF_SMALL)]
        if "method" in named:
            named["method"] = {b: a for a, b in _RENAMED.items()}.get(x := named["method"], x)
    return {
        name
        + to_json({k: named[k] for k in every if k in named and (k, named[k]) not in left}).decode()
        for left in (
            [*defaults.items()],
            [*defaults.items(), *_ADDED.get(name, {}).items()],
            *filled,
        )
    }


def _has_settings(line: Document, wanted: Any) -> bool:
    """Say whether a version 1 manifest entry was made with the settings of the recipe `wanted`.

    Only the settings that the hash in its file name did not cover are compared.
    """
    then, switches = line["recipe"], line[_PENDING]["switches"]
    if switches and any(getattr(wanted, name) != value for name, value in switches.items()):
        return False
    if wanted.negative is not None and wanted.negative != then.get("negative"):
        return False
    if wanted.chunks and not then["chunks"]:
        for text in filter(None, (wanted.prompt, wanted.negative)):
            if len(_PIECE.findall(text)) > _MANY_PIECES or "BREAK" in text:
                return False
    # Another file could pass for a row's `filename`. Pipelines round a size down, but not far.
    sides = zip(wanted.size or (), then.get("size") or (), strict=False)
    if line[_PENDING]["filename"] and not all(0 <= a - b < min(64, a / 4) for a, b in sides):
        return False
    methods = [*then["processors"], then.get("workflow") or {"name": None}]
    methods.append({"name": "Emphasis"} | _ADDED["Emphasis"])  # listed only with markup
    for method in wanted.methods:
        name = type(method).__name__
        keys = {*_ADDED.get(name, ()), "scenes", "target", "negative", "until"}
        keys &= method.model_fields_set
        given = method.model_dump(mode="json", include=keys)
        if not any(x["name"] == name and x.items() >= given.items() for x in methods):
            return False
    return True


def _reads_alike(then: Document, wanted: Any) -> bool:
    """Say whether the recipe `wanted` gets the same input pixels as the old recipe `then` got.

    Options for reading and fitting pictures can change these even if the files are the same.
    """
    today = reading.ReadOptions(*(getattr(wanted, name) for name in reading.ReadOptions._fields))
    earlier = today._replace(**{name: then[name] for name in today._fields if name in then})

    def read(terms: reading.ReadOptions) -> list[Image.Image]:
        with reading.using_options(terms, quiet=True):
            spanning = filter(None, (wanted.image, wanted.control and wanted.control.image))
            masks = [read_mask(wanted.mask, part=wanted.mask_part)] if wanted.mask else []
            return [*map(read_picture, spanning), *masks]

    try:
        pictures = read(today) if today != earlier else []
        if pictures and pictures != read(earlier):
            return False
    except SettingError:  # which the job will report
        return False
    if today.fit == earlier.fit or not then.get("size"):
        return True
    if wanted.size and not wanted.workflow:
        return all(has_shape(each.size, wanted.size) for each in pictures)
    return not any(is_distorted(each.size, then["size"]) for each in pictures)
