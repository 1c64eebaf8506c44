"""`load`: a diffusers pipeline from a name. It runs no downloaded code and reads no pickles."""

import contextlib
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

from diffattn import compat
from diffattn.call_defaults import CALL_DEFAULTS, set_call_defaults
from diffattn.families import published
from diffattn.loading import components, devices, guiders
from diffattn.loading.sources import DEMOS, explained
from diffattn.loading.spec import Blueprint
from diffattn.protocols import Pipeline
from diffattn.recipe.dtypes import dtype_name
from diffattn.workflows.pipelines import from_pipe

__all__ = ["BUILDING", "CALL_DEFAULTS", "DEMOS", "empty_denoiser", "hide_loading_bars", "load"]

# While it builds a model without weights, accelerate patches torch for every thread.
BUILDING = threading.RLock()


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    offload: devices.Offload | None = None,
    base: str | None = None,
) -> Any:
    """A pipeline from a hub id, a folder, a .safetensors or .gguf file, or "demo:dit".

    By default it runs on the best device, in float32 on a CPU and otherwise in the dtype that its
    family advises, with as little offloading as fits the GPU's free memory. `base` is the
    repository from which a single file takes its configuration and its other parts.
    """
    target = devices.choose_device(device)
    devices.check_offload(offload, target)
    wanted = dtype_name(dtype) if dtype else None
    blueprint = Blueprint.of(str(name), base)
    devices.check_offload(offload, target, is_modular=bool(blueprint.modular))
    pipe = build(blueprint, target, wanted)
    devices.place(pipe, target, offload, blueprint.family.is_video)
    return pipe


def build(
    blueprint: Blueprint, device: torch.device, dtype: str | None, quantised: Mapping[str, str] = {}
) -> Any:
    """The pipeline, not yet placed on the device. `quantised` has a method for some parts."""
    compat.warn_of_newer_diffusers()
    home, family = blueprint.home.place, blueprint.family
    with BUILDING, explained(blueprint.name):
        usual = getattr(torch, dtype) if dtype else _advised_dtype(blueprint, device)
        dtypes = {"default": usual, **dict.fromkeys(family.float32_components, torch.float32)}
        given = {name: None for name, x in blueprint.index.items() if x == [None, None]}
        pipe: Any = blueprint.pipeline if blueprint.modular else None
        # A block that is left out takes its other parts along.
        apart = [x for x in blueprint.present if x in pipe.component_names] if pipe else ()
        for name in dict.fromkeys([*apart, *blueprint.parts, *quantised]):
            part = blueprint.part(name)
            with explained(str(part.source.file or part.source.place), name):
                given[name] = components.load(part, dtypes.get(name, usual), quantised.get(name))
        if blueprint.modular:
            pipe.update_components(**given)
            _mend_tokenizers(pipe, blueprint)
            return pipe
        cls = blueprint.stock_pipeline
        added = {} if blueprint.pipeline is cls else {"controlnet": given.pop("controlnet")}
        if blueprint.whole_file:
            pipe = cls.from_single_file(
                str(blueprint.whole_file), config=home, dtype=usual, **given
            )
        else:
            own = [name for name in (*blueprint.denoisers, "vae") if name not in given]
            variant = blueprint.home.below(own[0]).variant() if own else None
            safe = {"use_safetensors": True, "trust_remote_code": False}
            pipe = cls.from_pretrained(home, dtype=dtypes, variant=variant, **safe, **given)
        if changes := published.scheduler_changes(blueprint.header):
            pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **changes)
        _mend_tokenizers(pipe, blueprint)
    if (defaults := Path(home, CALL_DEFAULTS)).is_file():
        set_call_defaults(pipe, json.loads(defaults.read_text()))
    return from_pipe(pipe, blueprint.pipeline, **added) if added else pipe


def _advised_dtype(blueprint: Blueprint, device: torch.device) -> torch.dtype:
    if device.type == "cpu" or blueprint.name.startswith("demo:"):
        return torch.float32
    config = blueprint.config(blueprint.denoisers[0]) if blueprint.denoisers else {}
    return devices.native(blueprint.family.gpu_dtype(config), device)


def _mend_tokenizers(pipe: Pipeline, blueprint: Blueprint) -> None:
    """transformers 5 builds whatever is called Llama's as Llama 2's, which loses the spaces."""
    for name, part in pipe.components.items():
        if isinstance(getattr(part, "tokenizer", part), transformers.LlamaTokenizer):
            with contextlib.suppress(OSError, ValueError):  # it has only SentencePiece's file
                _, source, _, revision, _ = blueprint.part(name)
                plain = transformers.PreTrainedTokenizerFast.from_pretrained(
                    source.place, subfolder=source.subfolder, revision=revision
                )
                if isinstance(plain.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel):
                    owner, key = (part, "tokenizer") if hasattr(part, "tokenizer") else (pipe, name)
                    setattr(owner, key, plain)


def empty_denoisers(blueprint: Blueprint) -> dict[str, Any]:
    """Built from their configurations alone, with no weights."""
    with explained(blueprint.name), BUILDING, torch.device("meta"):
        return {
            x: blueprint.class_of(x).from_config(blueprint.config(x)) for x in blueprint.denoisers
        }


def guiders_of(blueprint: Blueprint) -> dict[str, Any]:
    """Those that its pipeline will have. They have no weights."""
    found = guiders.of(blueprint.pipeline) if blueprint.modular else {}
    with explained(blueprint.name):
        for name in (x for x in guiders.NAMES if x in (*blueprint.present, *blueprint.parts)):
            found[name] = components.load(blueprint.part(name), torch.float32)
    return found


def empty_denoiser(name: str) -> Any:
    with explained(name):
        if not (models := empty_denoisers(Blueprint.of(name))):
            raise ValueError("it has neither a unet nor a transformer")
    return next(iter(models.values()))


def hide_loading_bars() -> None:
    """For our own programs, around models that load in a blink. Affects the whole process."""
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
