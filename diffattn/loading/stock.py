"""The classes that a repository may name: those of diffusers and transformers, and no others."""

from typing import Any, NamedTuple

import diffusers
import transformers

from diffattn.loading.sources import Source


class Part(NamedTuple):
    cls: Any
    source: Source
    configured_by: Source | None = None  # for a file; None lets diffusers tell
    revision: str | None = None  # these two where a modular index states them
    variant: str | None = None


def stock_class(library: str, name: object) -> Any:
    libraries = {"diffusers": diffusers, "transformers": transformers}
    module = libraries.get(library) or getattr(diffusers.pipelines, library, None)
    found = getattr(module, str(name), None) or getattr(
        module, str(name).removesuffix("Fast"), None
    )
    if found is None and library != "transformers":  # diffusers maps transformers' old names
        raise ValueError(f"{name} is not part of this diffusers, and downloaded code is not run")
    return found or object
