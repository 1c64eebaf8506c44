"""The base class of workflows that make pictures."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from diffattn.errors import SettingError
from diffattn.extend.processor import Processor
from diffattn.extend.settings import Settings
from diffattn.protocols import Pipeline

if TYPE_CHECKING:  # a dry run does without torch
    from diffattn.extend.report import Report


@dataclass(frozen=True)
class WorkflowOutput:
    """Holds the pictures that a workflow made, with its report and by-products."""

    pictures: list[Any]  # one, or one for each scene: PIL images, or of video lists of them
    report: "Report"
    extras: dict[str, Any] = field(default_factory=dict)  # by-products of that kind, as "original"
    watched: list[Any] | None = None  # what observers saw, where `pictures` are only part of it
    # By setting, smaller copies of given pictures that make the same outputs, for recipes to store.
    used: dict[str, Any] = field(default_factory=dict)


class Workflow(Settings):
    """Subclass this for a job that calls a pipeline several times. Declare settings as fields."""

    is_method: ClassVar[bool] = True
    needs: ClassVar[tuple[str, ...]] = ()  # which of "image" and "mask" it cannot do without
    takes: ClassVar[tuple[str, ...]] = ()  # and which others of the two it can use
    # Settings that name further models. A recipe loads each, and passes it to `run` by that name.
    loads: ClassVar[tuple[str, ...]] = ()
    prompts: ClassVar[tuple[str, ...]] = ()  # settings that hold further prompts, or parts of them
    resizes: ClassVar[bool] = False  # whether its pictures have another size than the call's

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        """Run the job on `pipe`, and return its pictures and report as a WorkflowOutput.

        `processors` are applied in addition to the workflow's own. `arguments` are the pipeline's
        keywords for one prompt. Among them, `image` and `mask` may be anything that `read_picture`
        and `read_mask` accept. A processor that observes sees the final pictures' outputs last.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(pipe).")

    def baseline(self) -> "Workflow":
        """Return the workflow that does the same job without the method, for comparisons."""
        return self

    def kept_bytes(self, keys: float, is_unet: bool) -> float:
        """Estimate the memory that its own processors keep, as `Processor.kept_bytes` does."""
        return 0

    def models(self) -> dict[str, str]:
        """Return a dict from each setting that names an additional model to that model's name."""
        return {key: name for key in self.loads if (name := getattr(self, key))}

    def check_pictures(self, image: Any = None, mask: Any = None) -> None:
        """Refuse an image or a mask that is missing, or that would go unused."""
        for name, given in (("image", image), ("mask", mask)):
            if given is None and name in self.needs:
                raise SettingError(f"{type(self).__name__} needs `{name}`. Give it one.", name)
            if given is not None and name not in (*self.needs, *self.takes):
                raise SettingError(f"{type(self).__name__} takes no `{name}`. Leave it out.", name)
