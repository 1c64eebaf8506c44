"""What a classic pipeline is made of, which can be read and checked without its weights."""

import functools
import inspect
import json
import threading
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import diffusers
import torch
import transformers

from diffattn import compat
from diffattn.call_defaults import CALL_DEFAULTS, set_call_defaults
from diffattn.errors import ModelError, SettingError, error_field, suggest
from diffattn.families import DENOISER_NAMES, family_of, published
from diffattn.families.base import Family
from diffattn.loading import components, weights
from diffattn.loading.components import Component, stock_class
from diffattn.loading.sources import Source, load_errors, read_header
from diffattn.workflows.pipelines import class_with_controlnet, from_pipe

NO_PART = "none"  # as a source, it leaves a component of a modular pipeline out
# While it builds a model without weights, accelerate patches torch for every thread.
BUILD_LOCK = threading.RLock()
_MODELS = (diffusers.ModelMixin, transformers.PreTrainedModel)

Dtypes = Mapping[str, torch.dtype]  # by component, with the key "default" for the others


@dataclass
class PipelineSpec:
    """A pipeline's class and configuration, and where each of its components comes from."""

    name: str
    base_repo: Source
    config: dict[str, Any]  # model_index.json, or the settings in a modular index
    own: dict[str, Component]  # the components that the repository lists
    replaced: dict[str, Component] = field(default_factory=dict)  # or added, by the user
    header: Mapping[str, torch.Tensor] = field(default_factory=dict)  # if `name` is a single file

    @property
    def components(self) -> dict[str, Component]:
        return self.own | self.replaced

    @property
    def denoisers(self) -> list[str]:
        return [name for name in DENOISER_NAMES if name in self.components]

    @property
    def family(self) -> Family:
        return family_of(self.components[self.denoisers[0]].cls if self.denoisers else object)

    @functools.cached_property
    def cls(self) -> Any:
        """Return the pipeline class that the repository names."""
        # Not DiffusionPipeline itself, which ignores a denoiser passed for an optional component.
        with error_field("model"), load_errors(self.name):
            return stock_class("diffusers", compat.class_name(self.config))

    @functools.cached_property
    def replaceable(self) -> dict[str, Any]:
        """Return the class that the pipeline expects for each component that a user may give."""
        _, *parameters = inspect.signature(self.cls.__init__).parameters.values()
        listed = (x for x in parameters if isinstance(self.config.get(x.name, []), list))
        expected = {each.name: each.annotation for each in listed if each.name != "scheduler"}
        return expected | {"controlnet": expected.get("controlnet")}

    def empty_pipeline(self) -> Any:
        """Return the pipeline's class, from which its arguments can be read without weights."""
        if "controlnet" in self.replaced and "controlnet" not in self.config:
            with error_field("parts"):
                return class_with_controlnet(self.cls, self.replaced["controlnet"].cls)
        return self.cls

    def empty_models(self, names: Iterable[str]) -> dict[str, Any]:
        """Build those of the named components that have weights, on the meta device."""
        models = {}
        with error_field("model"), load_errors(self.name), BUILD_LOCK, torch.device("meta"):
            for name in names:
                cls, source, config_source, *_ = self.components[name]
                if issubclass(cls, transformers.PreTrainedModel):
                    repo, subfolder, _ = config_source or source
                    models[name] = cls(cls.config_class.from_pretrained(repo, subfolder=subfolder))
                elif issubclass(cls, torch.nn.Module):
                    models[name] = self.from_config(name)
        return models

    def component(self, name: str) -> Component:
        """Return the component of that name, or raise an error that lists the others."""
        if name not in (known := self.components):
            raise SettingError(f"{self.name} has no part {name!r}. {suggest(name, known, 20)}")
        return known[name]

    def config_of(self, name: str) -> dict[str, Any]:
        """Read the configuration of a component from diffusers."""
        cls, source, config_source, revision, _ = self.component(name)
        repo, subfolder, _ = config_source or source
        try:
            return cls.load_config(repo, subfolder=subfolder or None, revision=revision)
        except OSError:  # the oldest repositories have no folders
            return cls.load_config(repo)

    def from_config(self, name: str) -> Any:
        """Build a component from its configuration alone."""
        return self.component(name).cls.from_config(self.config_of(name))

    def load(self, name: str, dtype: Any = torch.float32, quantisation: str | None = None) -> Any:
        """Load one component, with its weights if it has any."""
        component = self.component(name)
        source = str(component.source.file or component.source.repo)
        with error_field("parts" if name in self.replaced else "model"), load_errors(source, name):
            return components.load(component, dtype, quantisation)

    def build(self, dtypes: Dtypes, quantised: Mapping[str, str]) -> Any:
        """Load the whole pipeline. `quantised` gives a method for some of the components."""
        repo, cls = self.base_repo.repo, self.empty_pipeline()
        given = {name: None for name, x in self.config.items() if x == [None, None]}
        given |= self._load_separately((), dtypes, quantised)
        added = {} if cls is self.cls else {"controlnet": given.pop("controlnet")}
        own = [name for name in (*self.denoisers, "vae") if name not in given]
        variant = self.base_repo.child(own[0]).variant(dtypes.values()) if own else None
        safe = {"use_safetensors": True, "trust_remote_code": False}
        is_local = Path(repo).is_dir()
        folder = repo if is_local else self.cls.download(repo, variant=variant, **safe, **given)
        # The pipeline's own loader only logs that weights are missing or left over.
        for name, (kind, *_) in self.own.items():
            if name not in given and issubclass(kind, _MODELS):
                subfolder = name if Path(folder, name).is_dir() else ""  # the oldest have none
                with load_errors(repo, name):
                    component = Component(kind, Source(str(folder), subfolder))
                    given[name] = components.load(component, dtypes.get(name, dtypes["default"]))
        pipe = self.cls.from_pretrained(folder, dtype=dtypes, **safe, **given)
        pipe.register_to_config(**{compat.ORIGIN: repo})
        if changes := published.scheduler_changes(self.header):
            pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **changes)
        if (defaults := Path(repo, CALL_DEFAULTS)).is_file():
            set_call_defaults(pipe, json.loads(defaults.read_text()))
        return from_pipe(pipe, cls, **added) if added else pipe

    def _load_separately(
        self, names: Iterable[str], dtypes: Dtypes, quantised: Mapping[str, str]
    ) -> dict[str, Any]:
        """Load the named components, and all that are replaced or quantised."""
        return {
            name: self.load(name, dtypes.get(name, dtypes["default"]), quantised.get(name))
            for name in dict.fromkeys([*names, *self.replaced, *quantised])
        }

    def use_file(self, source: Source, file: Path, given: Collection[str]) -> None:
        """Take the denoiser from a single file, and the VAE and text encoders if it has them.

        The components named in `given` come from elsewhere.
        """
        denoiser = self.denoiser_in(file, given)
        self.replace(denoiser, source)
        taken = {*weights.own_keys(self.header, self.components[denoiser].cls)}
        for name, (cls, *_) in [*self.own.items()]:
            is_readable = name == "vae" and compat.single_file_converter(cls)
            if is_readable or name.startswith("text_encoder"):
                taken.update(keys := weights.prefixed(self.header, cls))
                if keys and name not in given:
                    self.replace(name, source)
        if "text_encoder" in self.replaced and "safety_checker" in self.own:
            del self.own["safety_checker"]
            self.config["safety_checker"] = [None, None]  # as diffusers loads a whole file
        if rest := {x.partition(".")[0] for x in self.header.keys() - taken if weights.matters(x)}:
            warnings.warn(
                f"{file.name} also holds {', '.join(sorted(rest)[:5])}, which is not read. The "
                f"other components are those of {self.base_repo.repo}.",
                stacklevel=2,
            )

    def denoiser_in(self, file: Path, given: Iterable[str]) -> str:
        """Return the name of the component, such as "transformer", whose weights are in `file`.

        Names in `given` are ruled out. If several remain, the file's name must tell, or this
        raises.
        """
        free = [name for name in self.denoisers if name not in given]
        name = free[0] if len(free) == 1 else published.expert_named(file.name)
        if name not in free:
            raise ModelError(
                f"Cannot tell which denoiser of {self.base_repo.repo} {file.name} is. Give that "
                "repository as the model, and the file as a part: --part "
                f"{(free or ['unet'])[0]}={file.name}",
                field="parts",
            )
        return name

    def check_optional(self, name: str) -> None:
        """Raise unless the user may leave out the component."""
        raise SettingError(f"Only a modular pipeline can leave out {name}. Keep it.")

    def check_replaceable(self, name: str) -> None:
        if name not in self.replaceable:
            raise SettingError(
                f"{self.cls.__name__} has no part {name!r} to replace. "
                f"{suggest(name, self.replaceable, 20)}"
            )

    def replace(self, name: str, source: Source) -> None:
        """Take a component from another source. Raise a ValueError if it does not fit."""
        self.check_replaceable(name)
        like = self.denoisers[0] if name in DENOISER_NAMES and name not in self.own else name
        cls: Any = self.components[like].cls if like in self.own else None
        if source.file:
            read_header(source.file)
            if cls:
                own = self.own[like]
                self.replaced[name] = Component(cls, source, own.config_source or own.source)
            else:
                self.replaced[name] = self._added_file(name, source)
            return
        if not cls or issubclass(cls, torch.nn.Module):  # a tokenizer has no config.json
            try:
                config = source.read_json("config.json")
            except OSError:  # a whole pipeline, which has that component
                config = (source := source.child(name)).read_json("config.json")
            if stated := compat.class_name(config):
                cls = stock_class("diffusers", stated)
            elif not cls:
                cls = self.replaceable[name]
            elif not issubclass(cls, transformers.PreTrainedModel):
                cls = None
            if not (isinstance(cls, type) and self._fits(like, cls, config)):
                raise ValueError(f"it is no {name} for {self.cls.__name__}")
        self.replaced[name] = Component(cls, source)

    def _fits(self, name: str, cls: type, config: Mapping[str, Any]) -> bool:
        if name == "vae" and name in self.own:
            configs = self.config_of(name), config
            depths = {each.get("latent_channels") or each.get("z_dim") for each in configs}
            return hasattr(cls, "decode") and len(depths - {None}) < 2
        if name == "controlnet":
            return "ControlNet" in cls.__name__
        return name not in self.denoisers or cls is self.components[name].cls

    def _added_file(self, name: str, source: Source) -> Component:
        """Return a Component for a weights file that adds the component `name` to the pipeline.

        Its class comes from the config.json beside the file. Only a ControlNet can do without that.
        """
        try:
            stated = compat.class_name(source.read_json("config.json"))
        except OSError:
            stated = None
        if stated:
            return Component(stock_class("diffusers", stated), source, source._replace(file=None))
        if name == "controlnet" and self.family.controlnet:
            config = Source(compat.single_file_kind(read_header(cast(Path, source.file)))[1])
            return Component(stock_class("diffusers", self.family.controlnet), source, config)
        raise ValueError("no config.json lies beside it. Give its folder or its repository")
