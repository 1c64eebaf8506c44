"""A recipe's learned embeddings (textual inversions), each as a word of the vocabulary."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from diffattn.errors import ModelError
from diffattn.protocols import Pipeline

# In a file for several text encoders: the suffix of each tensor's encoder and tokenizer.
_SUFFIXES = {"clip_l": "", "clip_g": "_2", "t5": "_2"}


def check(names: Sequence[str], cls: type) -> None:
    for name in names:
        if not hasattr(cls, "load_textual_inversion"):
            raise ModelError(f"{cls.__name__} takes no embeddings. Leave {name} out.")
        path = Path(name).expanduser()
        if not (path.is_file() and path.suffix == ".safetensors"):
            raise ModelError(f"The embedding {name!r} should be a .safetensors file that exists.")


def load(pipe: Pipeline, names: Sequence[str]) -> None:
    """The word is the file's name without its suffix."""
    check(names, type(pipe))
    for name in names:
        path = Path(name).expanduser()
        try:
            tensors = load_file(path)
            if not tensors or (len(tensors) > 1 and tensors.keys() - _SUFFIXES):
                raise ValueError("it should hold one tensor, or one for each text encoder")
            for key, vectors in tensors.items():
                suffix = _SUFFIXES.get(key, "")
                parts = {n: getattr(pipe, n + suffix, None) for n in ("tokenizer", "text_encoder")}
                if None in parts.values():
                    raise ValueError("it was made for another family of models")
                pipe.load_textual_inversion({path.stem: vectors}, **parts)
        except (SafetensorError, ValueError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise ModelError(f"Cannot load the embedding {name!r}: {reason}.") from error
