"""A recipe's LoRAs, as a pipeline's adapters."""

from collections.abc import Sequence
from pathlib import Path

from diffattn.errors import ModelError
from diffattn.jobs.models.loading import BUILDING
from diffattn.jobs.recipes.settings import Lora
from diffattn.protocols import Pipeline


def set_scales(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    pipe.set_adapters(_adapter_names(loras), [lora.scale for lora in loras])


def _adapter_names(loras: Sequence[Lora]) -> list[str]:
    return [f"lora_{index}" for index in range(len(loras))]


def load(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    for name, lora in zip(_adapter_names(loras), loras, strict=True):
        path = Path(lora.name).expanduser()
        if (path.is_file() or path.suffix == ".safetensors") and not (
            path.is_file() and path.suffix == ".safetensors"
        ):
            raise ModelError(f"The LoRA {lora.name!r} should be a .safetensors file that exists.")
        source, file = (str(path.parent), path.name) if path.is_file() else (lora.name, None)
        try:
            with BUILDING:
                pipe.load_lora_weights(
                    source, weight_name=file, adapter_name=name, use_safetensors=True
                )
        except Exception as error:  # diffusers and peft raise many kinds
            raise ModelError(
                f"Cannot load the LoRA {lora.name!r}: {' '.join(str(error).split())[:400]}"
            ) from error
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise ModelError(
                f"The LoRA {lora.name!r} has no weights for this model. Is it for another family?"
            )
