"""`load`: a diffusers pipeline from a name. It runs no downloaded code and reads no pickles."""

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.loaders import single_file_utils
from safetensors import SafetensorError, safe_open

from diffattn.errors import ModelError, suggest
from diffattn.families import DENOISER_NAMES, family_of
from diffattn.families.base import Family
from diffattn.jobs.models import devices

DEMOS = Path(__file__).parents[1] / "demo" / "models"
CALL_DEFAULTS = "call_defaults.json"  # diffusers does not save the arguments that a model needs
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
    wanted = getattr(torch, devices.dtype_name(dtype)) if dtype else None
    source = _locate(str(name))
    if wanted is None and (target.type == "cpu" or str(name).startswith("demo:")):
        wanted = torch.float32
    with _explained(str(name)):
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
        with torch.device("meta"):
            return index.denoiser_class().from_config(index.denoiser_config())


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    failures = (OSError, ValueError, SafetensorError, single_file_utils.SingleFileComponentError)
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
        home = source if checkpoint is None else _home_of(checkpoint)
        index = DiffusionPipeline.load_config(home)
        parts = {name: entry for name, entry in index.items() if isinstance(entry, list)}
        denoiser = next((name for name in DENOISER_NAMES if parts.get(name, [None])[0]), None)
        # Not DiffusionPipeline itself, which ignores a denoiser passed for an optional part.
        return cls(home, checkpoint, _stock_class(index.get("_class_name")), parts, denoiser)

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


def _home_of(checkpoint: dict[str, torch.Tensor]) -> str:
    """The hub repository that holds the configuration for a single file."""
    kind = single_file_utils.infer_diffusers_model_type(checkpoint)
    # diffusers takes whatever it does not recognise for Stable Diffusion 1.
    if kind == "v1" and not any(key.startswith("model.diffusion_model.") for key in checkpoint):
        raise ValueError("it is no checkpoint of a known model. If it is a LoRA, pass it as one")
    return single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]


def set_call_defaults(pipe: Any, defaults: dict[str, Any]) -> None:
    """Change the defaults of this one pipeline's call, also in the folders that it saves."""
    stock = type(pipe)
    old = inspect.signature(stock.__call__)
    new = old.replace(
        parameters=[
            p.replace(default=defaults.get(p.name, p.default)) for p in old.parameters.values()
        ]
    )

    @functools.wraps(stock.__call__)
    def __call__(*args: Any, **kwargs: Any) -> Any:
        bound = new.bind(*args, **kwargs)
        bound.apply_defaults()
        return stock.__call__(*bound.args, **bound.kwargs)

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        stock.save_pretrained(self, save_directory, *args, **kwargs)
        Path(save_directory, CALL_DEFAULTS).write_text(json.dumps(defaults, indent=2) + "\n")

    __call__.__signature__ = new  # type: ignore[attr-defined]
    members = {
        "__call__": __call__,
        "save_pretrained": save_pretrained,
        "__module__": stock.__module__,
    }
    object.__setattr__(
        pipe, "__class__", type(stock.__name__, (stock,), {**members, "call_defaults": defaults})
    )
