"""What a modular pipeline is made of, read from its repository's index.

diffusers' own loader imports whichever library the index names, falls back on pickles, and only
logs a component that fails. So the index is read here, and diffusers is given loaded components.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import transformers

from diffattn import compat
from diffattn.loading.components import Component, quiet_diffusers, stock_class
from diffattn.loading.pipeline_spec import Dtypes, PipelineSpec
from diffattn.loading.sources import PICKLES, WEIGHTS, Source

INDEX, BLOCKS = "modular_model_index.json", "modular_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_WITHOUT_WEIGHTS = re.compile(r"(Tokenizer|Processor|FeatureExtractor)(Fast|Pil)?$|Backend$")
_REMEDY = (
    "Upgrade diffusers or, if you trust that code, load it with diffusers and give diffattn the "
    "pipeline"
)


class ModularSpec(PipelineSpec):
    """The spec of a modular pipeline, whose blocks say which components it can use."""

    blocks_class: Any

    @classmethod
    def read(cls, name: str, repo: Source, left_out: Collection[str] = ()) -> "ModularSpec | None":
        """Return the spec of the modular pipeline in `repo`, or None if it has no modular index.

        The components named in `left_out` are skipped.
        """
        if "auto_map" in (_json(repo, BLOCKS) or {}):
            raise ValueError(
                f"its blocks are code of its own, and downloaded code is not run. {_REMEDY}"
            )
        if (index := _json(repo, INDEX)) is None:
            return None
        spec = cls(name, repo, {}, {})
        spec.cls = _subclass(compat.class_name(index), diffusers.ModularPipeline)
        spec.blocks_class = _blocks_class(compat.blocks_name(index), spec.cls)
        blocks = spec.blocks_class()
        # Only settings are passed on: diffusers would import what a component's entry names.
        spec.config = {x.name: index[x.name] for x in blocks.expected_configs if x.name in index}
        for key in sorted({each.name for each in blocks.expected_components} - {*left_out}):
            if _is_entry(index.get(key)) and (component := _component(repo, key, *index[key])):
                spec.own[key] = component
        return spec

    @functools.cached_property
    def replaceable(self) -> dict[str, Any]:
        expected = {each.name: each.type_hint for each in self.blocks_class().expected_components}
        # The other components are made from settings.
        loaded = {*self._pipeline_with(expected).pretrained_component_names, *self.own}
        return {name: cls for name, cls in expected.items() if name in loaded - {"scheduler"}}

    def empty_pipeline(self) -> Any:
        """Return an instance of the pipeline with no components loaded, to inspect its arguments.

        Unlike a classic pipeline's, they cannot be read from the class.
        """
        return self._pipeline_with(self.components)

    def _pipeline_with(self, names: Collection[str]) -> Any:
        blocks = self.blocks_class()
        if "prompt_upsampler" not in names:  # a language model that rewrites the prompt
            blocks.sub_blocks.pop("prompt_upsampler", None)
        with quiet_diffusers():
            return self.cls(blocks, self.base_repo.repo, modular_config_dict=self.config)

    def build(self, dtypes: Dtypes, quantised: Mapping[str, str]) -> Any:
        pipe = self.empty_pipeline()
        # A block that is left out takes its other components along.
        used = [name for name in self.own if name in pipe.component_names]
        pipe.update_components(**self._load_separately(used, dtypes, quantised))
        return pipe

    def check_optional(self, name: str) -> None:
        self.check_replaceable(name)


def _json(source: Source, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError):
        if isinstance(found := source.read_json(name), dict):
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
    # Blocks that were put together by hand are saved under the name of an empty container.
    for each in filter(None, (name, pipeline.default_blocks_name)):
        if getattr(found := _subclass(each, diffusers.ModularPipelineBlocks), "block_classes", ()):
            return found
    raise ValueError("its index names no blocks. Build it in Python, and give diffattn that")


def _is_entry(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 3 and isinstance(value[2], dict)


def _component(
    repo: Source, name: str, library: Any, kind: Any, entry: Mapping[str, Any]
) -> Component | None:
    """Return the component that an entry of the index describes, or None for an empty entry."""
    stated = entry.get("pretrained_model_name_or_path") or entry.get("repo")
    if not (stated or library):
        return None
    source = repo.child((entry.get("subfolder") or "") if stated else name)
    if isinstance(stated, str) and stated != repo.repo and not _has_local_copy(source):
        if Path(stated).suffix.lower() in (*WEIGHTS, *PICKLES):
            raise ValueError(f"its {name} is the file {stated}. Save that part as a folder")
        # Anything else is the folder that it was saved in, on another machine.
        if _HUB_ID.fullmatch(stated) or (Path(repo.repo).is_dir() and Path(stated).is_dir()):
            source = source._replace(repo=stated)
    library, kind = (library, kind) if library else entry.get("type_hint") or (None, None)
    revision = entry.get("revision") if source.repo == stated else None
    cls = _class_of(name, library, kind, source)
    return Component(cls, source, None, revision, entry.get("variant"))


def _has_local_copy(source: Source) -> bool:
    """Return whether the folder holds more than a config.json, as in a downloaded repository."""
    folder = Path(source.repo, source.subfolder)
    return bool(source.subfolder) and any(x.name != "config.json" for x in folder.glob("*"))


def _class_of(name: str, library: Any, kind: Any, source: Source) -> Any:
    if not kind or str(kind).startswith("AutoModel"):  # it would follow `auto_map`
        config = source.read_json("config.json")
        library = "diffusers" if compat.class_name(config) else "transformers"
        kind = compat.class_name(config) or next(iter(config.get("architectures") or ()), None)
    try:
        found = stock_class(str(library), kind)
    except ValueError:
        found = object
    models = (diffusers.ModelMixin, transformers.PreTrainedModel)
    weightless = (diffusers.SchedulerMixin, diffusers.BaseGuidance)
    if isinstance(found, type) and found is not object:
        # The stand-in for a class whose package is missing raises here, and names that package.
        is_loadable = hasattr(found, "from_pretrained")
        is_preprocessor = library == "transformers" and _WITHOUT_WEIGHTS.search(str(kind))
        if is_loadable and (is_preprocessor or issubclass(found, models + weightless)):
            return found
    raise ValueError(
        f"its {name} is {library}.{kind}, which is no part that this diffusers or transformers "
        f"has, and other code is not run. {_REMEDY}"
    )
