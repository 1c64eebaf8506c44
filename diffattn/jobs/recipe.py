"""A recipe: everything that decides a generation, in a form that can be stored and run."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from diffattn.jobs.recipes import formats
from diffattn.jobs.recipes.settings import RecipeSettings

if TYPE_CHECKING:
    from diffattn.jobs.models.devices import Offload
    from diffattn.jobs.outputs.result import Result


class Recipe(RecipeSettings):
    """Settings left as None take the model's defaults. A recipe stored with an output has none."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """From YAML, TOML or JSON, or from an earlier output."""
        return formats.read(cls, Path(path))

    def save(self, path: str | Path) -> None:
        """As YAML, TOML or JSON, by the file's suffix."""
        formats.save(self, Path(path))

    def run(self, device: str | None = None, offload: "Offload | None" = None) -> "Result":
        """Load the model and generate."""
        from diffattn.jobs import generate  # which imports diffusers

        return generate.generate(generate.load_for(self, device, offload), self)
