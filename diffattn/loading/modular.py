"""A modular repository's index.

diffusers' own loader imports whichever library the index names, falls back on pickles, and only
logs a part that fails. So the index is read here, and diffusers is handed finished parts.
"""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import transformers

from diffattn import compat
from diffattn.loading import quiet
from diffattn.loading.sources import PICKLES, WEIGHTS, Source
from diffattn.loading.stock import Part, stock_class

INDEX, BLOCKS = "modular_model_index.json", "modular_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_WITHOUT_WEIGHTS = re.compile(r"(Tokenizer|Processor|FeatureExtractor)(Fast|Pil)?$|Backend$")
_REMEDY = (
    "Upgrade diffusers or, if you trust that code, load it with diffusers and give diffattn the "
    "pipeline"
)


@dataclass
class Modular:
    cls: Any
    blocks: Any  # their class
    home: Source
    settings: dict[str, Any]
    parts: dict[str, Part]  # those that the index locates

    @classmethod
    def of(cls, home: Source, left_out: Collection[str] = ()) -> "Modular | None":
        """None if the repository is not modular."""
        if "auto_map" in (_json(home, BLOCKS) or {}):
            raise ValueError(
                f"its blocks are code of its own, and downloaded code is not run. {_REMEDY}"
            )
        if (index := _json(home, INDEX)) is None:
            return None
        pipeline = _subclass(compat.class_name(index), diffusers.ModularPipeline)
        blocks = _blocks_class(compat.blocks_name(index), pipeline)
        entries = {name: x for name, x in index.items() if _is_entry(x)}
        # A list for a part's name would have diffusers import what it says.
        known = {each.name for each in blocks().expected_configs}
        made = cls(pipeline, blocks, home, {k: x for k, x in index.items() if k in known}, {})
        for name in made.places.keys() & entries.keys() - {*left_out}:
            if part := _located(home, name, *entries[name]):
                made.parts[name] = part
        made.parts = dict(sorted(made.parts.items()))
        return made

    @property
    def places(self) -> dict[str, Any]:
        """The parts that its blocks can use, each with the class that they expect."""
        return {each.name: each.type_hint for each in self.blocks().expected_components}

    def empty(self, present: Collection[str]) -> Any:
        """The pipeline without its parts. Unlike its class, it knows the arguments of its call."""
        blocks = self.blocks()
        if "prompt_upsampler" not in present:  # a language model that rewrites the prompt
            blocks.sub_blocks.pop("prompt_upsampler", None)
        with quiet.new_guiders():
            return self.cls(blocks, self.home.place, modular_config_dict=self.settings)


def _json(source: Source, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError):
        if isinstance(found := source.json(name), dict):
            return found
        raise ValueError(f"its {name} holds no table")
    return None


def _subclass(name: object, base: type) -> Any:
    found = getattr(diffusers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(
            f"{name} is not part of this diffusers, and downloaded code is not run. {_REMEDY}"
        )
    return found


def _blocks_class(name: str | None, pipeline: Any) -> Any:
    """Blocks that were put together by hand are saved under the name of an empty container."""
    for each in filter(None, (name, pipeline.default_blocks_name)):
        if getattr(found := _subclass(each, diffusers.ModularPipelineBlocks), "block_classes", ()):
            return found
    raise ValueError("its index names no blocks. Build it in Python, and give diffattn that")


def _is_entry(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 3 and isinstance(value[2], dict)


def _located(
    home: Source, name: str, library: Any, kind: Any, spec: Mapping[str, Any]
) -> Part | None:
    place = spec.get("pretrained_model_name_or_path") or spec.get("repo")
    if not (place or library):
        return None
    own = home.below((spec.get("subfolder") or "") if place else name)
    if not isinstance(place, str) or place == home.place or _lies_in(own):
        source = own
    elif Path(place).suffix.lower() in (*WEIGHTS, *PICKLES):
        raise ValueError(f"its {name} is the file {place}. Save that part as a folder")
    elif _HUB_ID.fullmatch(place) or (Path(home.place).is_dir() and Path(place).is_dir()):
        source = own._replace(place=place)
    else:  # the folder that it was saved in, on another machine
        source = own
    library, kind = (library, kind) if library else spec.get("type_hint") or (None, None)
    revision = spec.get("revision") if source.place == place else None
    return Part(_class_of(name, library, kind, source), source, None, revision, spec.get("variant"))


def _lies_in(source: Source) -> bool:
    """A copy of a repository still names the original. It may have a model's config.json alone."""
    folder = Path(source.place, source.subfolder)
    return bool(source.subfolder) and any(x.name != "config.json" for x in folder.glob("*"))


def _class_of(name: str, library: Any, kind: Any, source: Source) -> Any:
    if not kind or str(kind).startswith("AutoModel"):  # it would follow `auto_map`
        config = source.json("config.json")
        library = "diffusers" if compat.class_name(config) else "transformers"
        kind = compat.class_name(config) or next(iter(config.get("architectures") or ()), None)
    try:
        found = stock_class(str(library), kind)
    except ValueError:
        found = object
    weighty = (diffusers.ModelMixin, transformers.PreTrainedModel)
    light = (diffusers.SchedulerMixin, diffusers.BaseGuidance)
    if isinstance(found, type) and found is not object:
        # The stand-in for a class whose package is missing raises here, and names that package.
        is_loadable = hasattr(found, "from_pretrained")
        is_light = library == "transformers" and _WITHOUT_WEIGHTS.search(str(kind))
        if is_loadable and (is_light or issubclass(found, weighty + light)):
            return found
    raise ValueError(
        f"its {name} is {library}.{kind}, which is no part that this diffusers or transformers "
        f"has, and other code is not run. {_REMEDY}"
    )
