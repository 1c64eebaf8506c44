"""Where weights are: a folder, a file or a repository. Pickles are refused here."""

import contextlib
import json
from collections.abc import Iterator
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
    place: str  # a folder or a repository
    subfolder: str = ""
    file: Path | None = None  # on this machine, where one was named

    def below(self, folder: str) -> "Source":
        return Source(self.place, f"{self.subfolder}/{folder}".strip("/"))

    def json(self, name: str) -> dict[str, Any]:
        path: Path | str = Path(self.place, self.subfolder, name)
        if not Path(self.place).is_dir():
            path = huggingface_hub.hf_hub_download(
                self.place, name, subfolder=self.subfolder or None
            )
        return json.loads(Path(path).read_bytes())

    def variant(self) -> str | None:
        """fp16, where its weights come in that form only."""
        names = [path.name for path in Path(self.place, self.subfolder).glob("*.safetensors")]
        if not Path(self.place).is_dir():
            with contextlib.suppress(OSError, HfHubHTTPError):  # offline, the cache decides
                listed = map(Path, huggingface_hub.list_repo_files(self.place))
                here = (path for path in listed if path.parent == Path(self.subfolder))
                names = [path.name for path in here if path.suffix == ".safetensors"]
        return "fp16" if names and all(".fp16" in name for name in names) else None


def locate(name: str, noun: str = "model") -> Source:
    """A file in a repository is downloaded."""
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
    with explained(name, noun):
        file = huggingface_hub.hf_hub_download(repository, "/".join(inside))
    return Source(repository, "/".join(inside[:-1]), Path(file))


def header(file: Path) -> dict[str, torch.Tensor]:
    """A checkpoint's names and shapes, without its weights."""
    if file.suffix.lower() == ".gguf":
        from gguf import GGUFReader

        shapes = {each.name: each.shape.tolist()[::-1] for each in GGUFReader(file).tensors}
    else:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            shapes = {name: tensors.get_slice(name).get_shape() for name in names}
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


@contextlib.contextmanager
def explained(name: str, noun: str = "model") -> Iterator[None]:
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
