"""Finding weights in a folder, a file or a hub repository. Pickles are refused here."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError, safe_open

from diffattn import compat
from diffattn.errors import DiffAttnError, ModelError, suggest

DEMOS = Path(__file__).parents[1] / "demo" / "models"
WEIGHTS = (".safetensors", ".gguf")
PICKLES = (".ckpt", ".pt", ".pth", ".bin", ".pkl", ".pickle")


class Source(NamedTuple):
    """Where a model, a component or an adapter is stored."""

    repo: str  # a folder or a hub id
    subfolder: str = ""
    file: Path | None = None  # on this machine, where one was named

    @property
    def is_gguf(self) -> bool:
        return self.file is not None and self.file.suffix.lower() == ".gguf"

    def child(self, folder: str) -> "Source":
        return Source(self.repo, f"{self.subfolder}/{folder}".strip("/"))

    def read_json(self, name: str) -> dict[str, Any]:
        path: Path | str = Path(self.repo, self.subfolder, name)
        if not Path(self.repo).is_dir():
            path = huggingface_hub.hf_hub_download(
                self.repo, name, subfolder=self.subfolder or None
            )
        return json.loads(Path(path).read_bytes())

    def variant(self, dtypes: Iterable[torch.dtype]) -> str | None:
        """Return "fp16" if that is the only variant, or a smaller download for these dtypes."""
        names = [path.name for path in Path(self.repo, self.subfolder).glob("*.safetensors")]
        is_enough = False
        if not Path(self.repo).is_dir():
            names, is_enough = self._weights_on_hub(), {*dtypes} == {torch.float16}
        halved = [name for name in names if ".fp16" in name]
        is_stock = any(name.startswith(("model", "diffusion_pytorch_model")) for name in halved)
        return "fp16" if is_stock and (is_enough or halved == names) else None

    def _weights_on_hub(self) -> list[str]:
        """Return the names of this folder's safetensors files, or offline of the cached ones."""
        try:
            listed = map(Path, huggingface_hub.list_repo_files(self.repo))
            here = [path for path in listed if path.parent == Path(self.subfolder)]
        except Exception:  # whose class depends on the hub's HTTP library
            config = f"{self.subfolder}/config.json".lstrip("/")
            cached = huggingface_hub.try_to_load_from_cache(self.repo, config)
            here = [*Path(cached).parent.iterdir()] if isinstance(cached, str) else []
        return [path.name for path in here if path.suffix == ".safetensors"]


def locate(name: str, noun: str = "model") -> Source:
    """Return where the named weights are, and download them if they are one file on the hub."""
    demos = {f"demo:{folder.name}": folder for folder in sorted(DEMOS.iterdir())}
    path = demos.get(name) or Path(name).expanduser()
    if name and path.is_dir():
        return Source(str(path))
    is_weights = path.suffix.lower() in WEIGHTS
    if not is_weights and (path.is_file() or path.suffix.lower() in PICKLES):
        raise ModelError(
            f"The {noun} {name!r} is not a .safetensors or .gguf file. Pickled checkpoints can run "
            "code: convert it first."
        )
    if path.is_file():
        return Source(str(path.parent), file=path)
    steps = name.split("/")
    is_remote = len(steps) > 1 + is_weights and not name.startswith((".", "/", "~"))
    if not is_remote or ":" in name:
        raise ModelError(
            f"There is no {noun} {name!r}. Give a hub id (owner/name), a folder, a .safetensors "
            f"file or owner/name/file. {suggest(name, demos) if noun == 'model' else ''}".strip()
        )
    repository, inside = "/".join(steps[:2]), steps[2:]
    if not is_weights:
        return Source(repository, "/".join(inside))
    with load_errors(name, noun):
        file = huggingface_hub.hf_hub_download(repository, "/".join(inside))
    return Source(repository, "/".join(inside[:-1]), Path(file))


def read_header(file: Path) -> dict[str, torch.Tensor]:
    """Return a checkpoint's tensors by name, with their shapes but without their values."""
    if file.suffix.lower() == ".gguf":
        from gguf import GGUFReader

        shapes = {each.name: each.shape.tolist()[::-1] for each in GGUFReader(file).tensors}
    else:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            shapes = {name: tensors.get_slice(name).get_shape() for name in names}
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


@contextlib.contextmanager
def load_errors(name: str, noun: str = "model") -> Iterator[None]:
    """Turn the errors of loading `name` into a ModelError that gives the cause and a remedy."""
    failures = (OSError, ValueError, SafetensorError, ImportError, HfHubHTTPError)
    try:
        yield
    except DiffAttnError:
        raise
    except (*failures, compat.single_file_error()) as error:
        reason = " ".join(str(error).split())[:400]
        raise ModelError(f"Cannot load the {noun} {name!r}: {reason}{_remedy(error)}") from error


def _remedy(error: Exception) -> str:
    text = str(error).lower()
    if isinstance(error, ImportError):
        extra = next((x for x in ("torchvision", "gguf", "bitsandbytes") if x in text), None)
        return f" In diffattn's folder: pip install '.[{extra}]'" if extra else ""
    if any(
        sign in text for sign in ("valid model identifier", "gated", "401 client", "403 client")
    ):
        return " If it is gated, accept its licence on its page, and run `hf auth login`."
    return ""
