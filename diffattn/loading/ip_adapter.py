"""A recipe's IP-Adapter. Its image encoder is loaded as a part, so that no pickle is read."""

from pathlib import Path

from diffattn.errors import ModelError
from diffattn.loading import sources
from diffattn.loading.pipelines import BUILDING
from diffattn.loading.spec import Blueprint
from diffattn.protocols import Pipeline

NOUN = "IP-Adapter"


def add_encoder(blueprint: Blueprint, name: str) -> None:
    """Check the adapter, and unless the recipe names an encoder take the one beside it."""
    if not hasattr(blueprint.pipeline, "load_ip_adapter"):
        raise ModelError(f"{blueprint.stock_pipeline.__name__} takes no IP-Adapter. Leave it out.")
    source = sources.locate(name, NOUN)
    with sources.explained(name, NOUN):
        if not (source.file and source.file.suffix == ".safetensors"):
            raise ValueError("name its .safetensors file, as in owner/repo/folder/file.safetensors")
        sources.header(source.file)
    if "image_encoder" in (*blueprint.parts, *blueprint.present):
        return
    try:
        if "vit-h" in source.file.name and Path(source.place, source.subfolder).name != "models":
            raise ValueError("the one beside it is another")
        blueprint.replace("image_encoder", source.below("image_encoder"))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot tell the image encoder of {name}. Name it, as in --part "
            "image_encoder=h94/IP-Adapter/models/image_encoder"
        ) from error


def load(pipe: Pipeline, name: str) -> None:
    file = sources.locate(name, NOUN).file
    assert file
    try:
        with BUILDING, sources.explained(name, NOUN):
            pipe.load_ip_adapter(str(file.parent), weight_name=file.name, subfolder="")
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"The IP-Adapter {name!r} is for another model. Choose its own."
        ) from error
