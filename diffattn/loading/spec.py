"""What a pipeline is made of, read and checked without its weights."""

import inspect
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline

from diffattn import compat
from diffattn.errors import ModelError, SettingError, suggest
from diffattn.families import DENOISER_NAMES, family_of, published
from diffattn.families.base import Family
from diffattn.loading import sources
from diffattn.loading.modular import Modular
from diffattn.loading.sources import Source
from diffattn.loading.stock import Part, stock_class
from diffattn.workflows.pipelines import class_with_controlnet

_TEXT_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")
NO_PART = "none"  # as a source, it leaves a part of a modular pipeline out


@dataclass
class Blueprint:
    name: str
    home: Source
    index: dict[str, Any]  # its model_index.json, or the like of that for a modular one
    header: Mapping[str, torch.Tensor] = field(default_factory=dict)  # of a single file
    whole_file: Path | None = None  # that holds the text encoders too
    parts: dict[str, Part] = field(default_factory=dict)  # that come from elsewhere
    modular: Modular | None = None

    @classmethod
    def of(cls, name: str, base: str | None = None, parts: Mapping[str, str] = {}) -> "Blueprint":
        source = sources.locate(name)
        if base and not source.file:
            raise SettingError(f"`base` is for a single file, and {name} is none. Leave it out.")
        with sources.explained(name):
            header = sources.header(source.file) if source.file else {}
            home = sources.locate(base or _home(source.file, header)) if source.file else source
            if home.file or home.subfolder:
                raise ValueError("a whole model is a folder or a hub id such as owner/name")
            left_out = [part for part, each in parts.items() if each == NO_PART]
            index, modular = _index_of(home, left_out)
            made = cls(name, home, index, header, modular=modular)
            for part in made.present:
                made.class_of(part)
            if any(key.startswith(_TEXT_ENCODER_PREFIXES) for key in header):
                if modular:
                    raise ValueError("a modular base takes a file that holds a denoiser alone")
                made.whole_file = source.file
            elif source.file:
                made.replace(made._denoiser_in(source.file, parts), source)
        for part, each in parts.items():
            if part in left_out:
                if not modular:
                    raise SettingError(f"Only a modular pipeline can leave out {part}. Keep it.")
                made._check_replaceable(part)
                continue
            with sources.explained(each, part):
                made.replace(part, sources.locate(each, part))
        return made

    @property
    def present(self) -> list[str]:
        return [name for name, x in self.index.items() if isinstance(x, list) and x[0]]

    @property
    def denoisers(self) -> list[str]:
        return [name for name in DENOISER_NAMES if name in (*self.present, *self.parts)]

    @property
    def family(self) -> Family:
        return family_of(self.class_of(self.denoisers[0]) if self.denoisers else object)

    @property
    def stock_pipeline(self) -> Any:
        if self.modular:
            return self.modular.cls
        # Not DiffusionPipeline itself, which ignores a denoiser passed for an optional part.
        return stock_class("diffusers", compat.class_name(self.index))

    @property
    def pipeline(self) -> Any:
        """Its class or, since a modular class says nothing of its call, one without parts."""
        if self.modular:
            return self.modular.empty([*self.present, *self.parts])
        if "controlnet" in self.parts and "controlnet" not in self.index:
            return class_with_controlnet(self.stock_pipeline, self.class_of("controlnet"))
        return self.stock_pipeline

    def class_of(self, part: str) -> Any:
        if part in self.parts or self.modular:
            return self.part(part).cls
        return stock_class(*self.index[part])

    def part(self, name: str) -> Part:
        if name in self.parts:
            return self.parts[name]
        if name not in self.present:
            known = [*self.present, *self.parts]
            raise SettingError(f"{self.name} has no part {name!r}. {suggest(name, known, 20)}")
        if self.modular:
            return self.modular.parts[name]
        home = self.home.below(name)
        if self.whole_file and name in DENOISER_NAMES:
            return Part(self.class_of(name), Source("", file=self.whole_file), home)
        return Part(self.class_of(name), home)

    def config(self, name: str) -> dict[str, Any]:
        cls, source, configured_by, revision, _ = self.part(name)
        source = configured_by or source
        try:
            folder = source.subfolder or None
            return cls.load_config(source.place, subfolder=folder, revision=revision)
        except OSError:  # the oldest repositories have no folders
            return cls.load_config(source.place)

    def leave_out(self, name: str) -> None:
        self.index.pop(name, None)

    @property
    def _declared(self) -> dict[str, Any]:
        """The parts that the pipeline has a place for, each with the class that it expects."""
        if self.modular:
            return self.modular.places
        _, *parameters = inspect.signature(self.stock_pipeline.__init__).parameters.values()
        parts = (x for x in parameters if isinstance(self.index.get(x.name, []), list))
        return {each.name: each.annotation for each in parts}

    def _check_replaceable(self, name: str) -> None:
        known = [x for x in self._declared if x != "scheduler"]
        if self.modular:  # the others are made from settings
            loaded = self.modular.empty(known).pretrained_component_names
            known = [x for x in known if x in (*loaded, *self.present)]
        else:
            known.append("controlnet")
        if name not in known:
            raise SettingError(
                f"{self.stock_pipeline.__name__} has no part {name!r} to replace. "
                f"{suggest(name, known, 20)}"
            )

    def replace(self, name: str, source: Source) -> None:
        self._check_replaceable(name)
        like = self.denoisers[0] if name in DENOISER_NAMES and name not in self.present else name
        if source.file:
            sources.header(source.file)
            if like in self.present:
                home = self.modular.parts[like].source if self.modular else self.home.below(like)
                self.parts[name] = Part(self.class_of(like), source, home)
            else:
                self.parts[name] = _added_file(name, source, self.family)
            return
        if like in self.present and not issubclass(self.class_of(like), torch.nn.Module):
            self.parts[name] = Part(self.class_of(like), source)  # a tokenizer
            return
        try:
            config = source.json("config.json")
        except OSError:  # a whole pipeline, which has that part
            config = (source := source.below(name)).json("config.json")
        wanted = self.class_of(like) if like in self.present else None
        if stated := compat.class_name(config):
            wanted = stock_class("diffusers", stated)
        elif wanted is None or not issubclass(wanted, transformers.PreTrainedModel):
            wanted = self._declared.get(name) if wanted is None else None
        if not (isinstance(wanted, type) and self._fits(like, wanted, config)):
            raise ValueError(f"it is no {name} for {self.stock_pipeline.__name__}")
        self.parts[name] = Part(wanted, source)

    def _fits(self, name: str, cls: type, config: Mapping[str, Any]) -> bool:
        if name == "vae" and name in self.present:
            depths = {
                each.get("latent_channels") or each.get("z_dim")
                for each in (self.config(name), config)
            }
            return hasattr(cls, "decode") and len(depths - {None}) < 2
        if name == "controlnet":
            return "ControlNet" in cls.__name__
        return name not in self.denoisers or cls is self.class_of(name)

    def _denoiser_in(self, file: Path, parts: Mapping[str, str]) -> str:
        free = [name for name in self.denoisers if name not in parts]
        if len(free) == 1:
            return free[0]
        if (named := published.expert_named(file.name)) in free:
            return str(named)
        raise ModelError(
            f"Cannot tell which denoiser of {self.home.place} {file.name} is. Give that repository "
            f"as the model, and the file as a part: --part {(free or ['unet'])[0]}={file.name}"
        )


def _index_of(home: Source, left_out: list[str]) -> tuple[dict[str, Any], Modular | None]:
    """A repository that has both indexes is classic, if diffusers has that pipeline."""
    try:
        index = DiffusionPipeline.load_config(home.place)
    except OSError:
        if not (modular := Modular.of(home, left_out)):
            raise
    else:
        stated = getattr(diffusers, str(compat.class_name(index)), None)
        is_classic = isinstance(stated, type) and not issubclass(stated, diffusers.ModularPipeline)
        if is_classic or not (modular := Modular.of(home, left_out)):
            return index, None
    parts = modular.parts.items()
    plain = {key: x for key, x in modular.settings.items() if not isinstance(x, list)}
    return plain | {name: [x.cls.__module__, x.cls.__name__] for name, x in parts}, modular


def _home(file: Path, header: Mapping[str, torch.Tensor]) -> str:
    homes = published.base_repos(header)
    if len(homes) == 1:
        return homes[0].repository
    if not homes:
        raise ValueError(
            "it is no checkpoint of a known model. If it is a LoRA, pass it as one; otherwise name "
            "the repository that it belongs to with --base"
        )
    choices = " or ".join(each.repository for each in homes)
    named = (each for each in homes if re.search(each.named, file.name, re.IGNORECASE))
    if not (home := next(named, None) or next((each for each in homes if each.is_usual), None)):
        raise ValueError(f"its weights fit {choices}. Say which with --base")
    warnings.warn(
        f"{file.name} is taken for {home.repository}. It fits {choices}: choose with --base.",
        stacklevel=2,
    )
    return home.repository


def _added_file(name: str, source: Source, family: Family) -> Part:
    """A part that the model's own repository says nothing about."""
    try:
        stated = compat.class_name(source.json("config.json"))
    except OSError:
        stated = None
    if stated:
        return Part(stock_class("diffusers", stated), source, source._replace(file=None))
    if name == "controlnet" and family.controlnet:
        return Part(stock_class("diffusers", family.controlnet), source)
    raise ValueError("no config.json lies beside it. Give its folder or its repository")
