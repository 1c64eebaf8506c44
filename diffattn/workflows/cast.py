"""Several subjects that keep their looks from scene to scene."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import model_validator
from skimage import measure, morphology
from torch import Tensor

from diffattn.core.attach import attach
from diffattn.errors import ModelError, SettingError
from diffattn.extend import Fraction, Processor, Workflow, WorkflowOutput
from diffattn.families import family_in
from diffattn.images.heat import as_image, stretched
from diffattn.images.regions import Region
from diffattn.processors.analysis.maps import Maps
from diffattn.processors.analysis.observer import Observer
from diffattn.processors.analysis.running_maps import smoothed
from diffattn.processors.layout.ir_diffusion import IRDiffusion, Pictures, SubjectSettings
from diffattn.processors.layout.regions import Regions
from diffattn.prompts.words import Marked, occurrences
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import checked_pictures
from diffattn.workflows.scenes import (
    Generate,
    Text,
    Texts,
    collecting,
    from_one_noise,
    plain_text,
    prompt_of,
    require_somewhere,
    stacks_for,
)

SETTLED = (0.5, 1.0)  # before, a map also shows where its subject might have gone
ZOOM = 4  # of a map, so that the edge of a mask can run through a token


class Cast(SubjectSettings, Workflow):
    """Draw the same subjects in several scenes, each with the looks of its own portrait.

    Each subject is drawn alone. The scenes share their noise, and refer to the portraits by
    IRDiffusion, in `regions` or else where the subjects attend in a draft of the scene.
    """

    prompts = ("scenes",)

    subjects: Texts
    """The words of each subject, as they stand in the prompt or in a scene."""
    scenes: Texts | None = None
    """The words that follow the prompt, for each picture. By default the prompt stands alone."""
    regions: dict[Text, Region] | None = None
    """For each subject, its box or mask in every scene. By default a draft of the scene decides."""
    portraits: Texts | None = None
    """For each subject, the prompt of its portrait. By default its words alone."""
    images: Pictures | None = None
    """Your own portraits, one for each subject, cropped to it or on a transparent ground."""
    threshold: Fraction = 0.5
    """A subject lies where its map is above this share of its range."""

    @model_validator(mode="after")
    def _one_for_each(self) -> Self:
        if len({each.lower() for each in self.subjects}) < len(self.subjects):
            raise SettingError("Cast has a subject twice. Give each one words of its own.")
        for name, given in (("portraits", self.portraits), ("images", self.images)):
            if given is not None and len(given) != len(self.subjects):
                raise SettingError(
                    f"Cast has {len(self.subjects)} subjects and {len(given)} `{name}`. Give one "
                    "for each, in the same order."
                )
        if self.portraits and self.images:
            raise SettingError("With `images`, Cast draws no `portraits`. Leave either out.")
        if self.regions and self.regions.keys() != set(self.subjects):
            raise SettingError(
                f"Cast has `regions` for {', '.join(self.regions)}. Give one for each of "
                f"{', '.join(self.subjects)}, or none."
            )
        return self

    def baseline(self) -> "Cast":
        """Return a Cast whose scenes share only their seed, for comparisons."""
        return self.model_copy(update={"strength": 0.0, "isolate": False})

    def kept_bytes(self, keys: float, is_unet: bool) -> float:
        return 2 * len(self.subjects) * keys  # each portrait's keys and values

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        checked_pictures(self, pipe, arguments)
        start = prompt_of(self, pipe, arguments)
        prompts = [f"{start} {scene}".strip() for scene in self.scenes or [""]]
        plain = [plain_text(prompt, processors) for prompt in prompts]
        self._check(pipe, plain, arguments)
        stacks = stacks_for(plain, processors)
        generate = from_one_noise(pipe, arguments)

        portraits: dict[str, Any] = {}
        if self.strength or self.isolate:
            images = self.images or self._portraits(pipe, generate, arguments.get("generator"))
            portraits = dict(zip(self.subjects, images, strict=True))
        pictures: list[Any] = []
        with collecting(processors):
            for prompt, text, stack in zip(prompts, plain, stacks, strict=True):
                cast = {s: each for s, each in portraits.items() if occurrences(s, Marked(text))}
                own = self._placed(pipe, generate, prompt, stack, cast) if cast else []
                with attach(pipe, *stack, *own) as run:
                    pictures.extend(generate(prompt))
        return WorkflowOutput(pictures, run.report(), {} if self.images else portraits)

    def _check(self, pipe: Pipeline, prompts: Sequence[str], arguments: dict[str, Any]) -> None:
        if reason := IRDiffusion.model_construct().unmet_requirement(family_in(pipe)):
            raise ModelError(f"Cast {reason}. For one subject, use Story.")
        if (arguments.get("num_images_per_prompt") or 1) > 1:
            raise SettingError(
                "Cast makes one picture for each scene. Leave out `num_images_per_prompt`."
            )
        for subject in self.subjects:
            require_somewhere(subject, prompts)

    def _portraits(self, pipe: Pipeline, generate: Generate, generator: Any) -> list[Image.Image]:
        """Draw each subject on a transparent background, each from a different noise."""
        (source,) = copy.deepcopy(generator if isinstance(generator, list) else [generator])
        device, portraits = getattr(source, "device", None), []
        for subject, prompt in zip(self.subjects, self.portraits or self.subjects, strict=True):
            seed = int(torch.randint(2**62, (), generator=source, device=device))
            noise = {"generator": torch.Generator().manual_seed(seed), "latents": None}
            with attach(pipe, maps := Maps([subject], during=SETTLED)):
                portrait = as_image(generate(prompt, output_type="pil", **noise)[0])
            (mask,) = _masks(maps[subject], self.threshold)
            portrait.putalpha(Image.fromarray(mask).resize(portrait.size))
            portraits.append(portrait)
        return portraits

    def _placed(
        self,
        pipe: Pipeline,
        generate: Generate,
        prompt: str,
        stack: Sequence[Processor],
        portraits: dict[str, Any],
    ) -> list[Processor]:
        """Return the processors that give each subject of a scene the looks of its portrait.

        Without `regions`, it first generates the scene once, to see where each subject lands.
        """
        settings = {name: getattr(self, name) for name in SubjectSettings.model_fields}
        settings["images"] = [*portraits.values()]
        if self.regions:
            regions = {subject: self.regions[subject] for subject in portraits}
            return [Regions(regions), IRDiffusion(regions, **settings)]
        editors = [each for each in stack if not isinstance(each, Observer)]
        with attach(pipe, *editors, maps := Maps([*portraits], during=SETTLED)):
            generate(prompt, output_type="latent")
        masks = _masks(torch.cat([maps[subject] for subject in portraits]), self.threshold)
        return [IRDiffusion(dict(zip(portraits, masks, strict=True)), **settings)]


def _masks(maps: Tensor, threshold: float) -> list[np.ndarray]:
    """Turn the subjects' attention maps, (subjects, height, width), into one enlarged mask each.

    A mask is the convex hull of the area around the map's peak where it reaches `threshold` and no
    other map is higher.
    """
    fine = F.interpolate(smoothed(maps)[None], scale_factor=ZOOM, mode="bilinear")[0]
    heat, masks = np.stack([*map(stretched, fine)]), []
    for own in heat:
        parts = measure.label((own >= threshold) & (own == heat.max(0)))
        # The hull, since a word may attend to its subject's outline alone.
        masks.append(morphology.convex_hull_image(parts == parts.flat[own.argmax()]))
    return masks
