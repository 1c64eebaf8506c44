"""`load`: a diffusers pipeline from a name. It runs no downloaded code and reads no pickles."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from safetensors import SafetensorError, safe_open

from diffattn import compat
from diffattn.core.call_defaults import CALL_DEFAULTS, set_call_defaults
from diffattn.errors import ModelError, suggest
from diffattn.families import DENOISER_NAMES, family_of
from diffattn.families.base import Family
from diffattn.jobs.models import devices
from diffattn.jobs.recipes.dtypes import dtype_name

DEMOS = Path(__file__).parents[2] / "demo" / "models"
# While it builds a model without weights, accelerate patches torch for every thread.
BUILDING = threading.RLock()
_TEXT_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    offload: devices.Offload | None = None,
) -> Any:
    """A pipeline from a hub id, a folder, a .safetensors checkpoint, or "demo:dit".

    By default it runs on the best device, in float32 on a CPU and otherwise in the dtype that its
    family advises, with as little offloading as fits the GPU's free memory.
    """
    target = devices.choose_device(device)
    devices.check_offload(offload, target)
    wanted = getattr(torch, dtype_name(dtype)) if dtype else None
    source = _locate(str(name))
    if wanted is None and (target.type == "cpu" or str(name).startswith("demo:")):
        wanted = torch.float32
    compat.warn_of_newer_diffusers()
    with BUILDING, _explained(str(name)):
        pipe, family = _read(source, wanted)
    if (defaults := Path(source, CALL_DEFAULTS)).is_file():
        set_call_defaults(pipe, json.loads(defaults.read_text()))
    devices.place(pipe, target, offload, family.is_video)
    return pipe


def empty_denoiser(name: str) -> Any:
    """The model's denoiser, built from its configuration alone, with no weights."""
    source = _locate(name)
    with _explained(name):
        index = _Index.of(source)
        if index.denoiser is None:
            raise ValueError("it has neither a unet nor a transformer")
        with BUILDING, torch.device("meta"):
            return index.denoiser_class().from_config(index.denoiser_config())


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    failures = (OSError, ValueError, SafetensorError, compat.single_file_error())
    try:
        yield
    except failures as error:
        raise ModelError(f"Cannot load {name!r}: {' '.join(str(error).split())[:400]}") from error


def hide_loading_bars() -> None:
    """For our own programs, around models that load in a blink. Affects the whole process."""
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()


def _locate(name: str) -> str:
    demos = {f"demo:{folder.name}": folder for folder in sorted(DEMOS.iterdir())}
    if name in demos:
        return str(demos[name])
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".safetensors":
        raise ModelError(
            f"{name!r} is not a .safetensors file. Pickled checkpoints can run code: convert it "
            "first."
        )
    if name and path.exists():
        return str(path)
    if (
        name.count("/") != 1
        or name.startswith((".", "/", "~"))
        or path.suffix in (".safetensors", ".ckpt")
    ):
        raise ModelError(
            f"There is no model {name!r}. Give a hub id (owner/name), a folder, a .safetensors "
            f"file or a bundled model. {suggest(name, demos)}"
        )
    return name


class _Index(NamedTuple):
    """What a pipeline is made of, read without its weights."""

    home: str
    checkpoint: dict[str, torch.Tensor] | None  # the header of a single file
    pipeline: Any
    parts: dict[str, list[str | None]]  # library and class
    denoiser: str | None

    @classmethod
    def of(cls, source: str) -> "_Index":
        checkpoint = _header(source) if Path(source).is_file() else None
        home = source if checkpoint is None else compat.single_file_home(checkpoint)
        if home is None:
            raise ValueError(
                "it is no checkpoint of a known model. If it is a LoRA, pass it as one"
            )
        index = DiffusionPipeline.load_config(home)
        parts = {name: entry for name, entry in index.items() if isinstance(entry, list)}
        denoiser = next((name for name in DENOISER_NAMES if parts.get(name, [None])[0]), None)
        # Not DiffusionPipeline itself, which ignores a denoiser passed for an optional part.
        return cls(home, checkpoint, _stock_class(compat.class_name(index)), parts, denoiser)

    def denoiser_class(self) -> Any:
        return _stock_class(self.parts[str(self.denoiser)][1])

    def denoiser_config(self) -> dict[str, Any]:
        try:
            return self.denoiser_class().load_config(self.home, subfolder=self.denoiser)
        except OSError:  # the oldest repositories have no folders
            return self.denoiser_class().load_config(self.home)


def _stock_class(name: object) -> Any:
    if (found := getattr(diffusers, str(name), None)) is None:
        raise ValueError(f"{name} is not part of this diffusers, and downloaded code is not run")
    return found


def _read(source: str, dtype: torch.dtype | None) -> tuple[Any, Family]:
    home, checkpoint, pipeline, parts, denoiser = index = _Index.of(source)
    family = family_of(index.denoiser_class() if denoiser else object)
    dtype = dtype or family.gpu_dtype(index.denoiser_config() if denoiser else {})
    options: dict[str, Any] = {name: None for name, entry in parts.items() if entry[0] is None}

    if checkpoint is not None:
        if any(key.startswith(_TEXT_ENCODER_PREFIXES) for key in checkpoint):
            return pipeline.from_single_file(source, config=home, dtype=dtype, **options), family
        if denoiser is None:
            raise ValueError("it holds no denoiser")
        # The file holds the denoiser alone, and the other parts are its family's.
        model = index.denoiser_class()
        try:
            options[denoiser] = model.from_single_file(
                source, config=home, subfolder=denoiser, dtype=dtype
            )
        except NotImplementedError as error:  # torch's word for weights that were never loaded
            raise ValueError(f"it lacks some weights of {model.__name__}") from error
    dtypes = {"default": dtype, **dict.fromkeys(family.float32_parts, torch.float32)}
    pipe = pipeline.from_pretrained(
        home, dtype=dtypes, use_safetensors=True, trust_remote_code=False, **options
    )
    return pipe, family


def _header(file: str) -> dict[str, torch.Tensor]:
    """A checkpoint's names and shapes, without its weights."""
    with safe_open(file, "pt") as tensors:
        names = tensors.keys()
        return {
            name: torch.empty(tensors.get_slice(name).get_shape(), device="meta") for name in names
        }
