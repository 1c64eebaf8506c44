"""A recipe: everything that decides a generation, in a form that can be stored and run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from diffattn.errors import SettingError
from diffattn.jobs.recipes import formats
from diffattn.jobs.recipes.settings import RecipeSettings

if TYPE_CHECKING:
    from diffattn.jobs.models.devices import Offload
    from diffattn.jobs.outputs.result import Result


class Recipe(RecipeSettings):
    """Settings left as None take the model's defaults. A recipe stored with an output has none."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """From YAML, TOML or JSON, an earlier output, or a picture of AUTOMATIC1111 or Forge.

        For the last, one warning lists what was not carried over.
        """
        return formats.read(cls, Path(path))

    def save(self, path: str | Path) -> None:
        """As YAML, TOML or JSON, by the file's suffix."""
        formats.save(self, Path(path))

    def run(
        self,
        device: str | None = None,
        offload: "Offload | None" = None,
        *,
        pipe: Any = None,
        compile: bool = False,
    ) -> "Result":
        """Load the model and generate; or generate with your `pipe`, which is left as it was."""
        from diffattn.jobs import generate, preparing  # which import diffusers

        if pipe is None:
            return generate.generate(preparing.load_for(self, device, offload, compile), self)
        if device or offload or compile:
            raise SettingError(
                "Your `pipe` runs as you placed it. Leave out device, offload and compile."
            )
        return generate.run_on(pipe, self)
