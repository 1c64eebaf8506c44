"""A recipe's pictures: as a run gets them, and as its output stores and shows them."""

from collections.abc import Mapping, Sequence

from PIL import Image

from diffattn.errors import SettingError
from diffattn.images import masks
from diffattn.images.pictures import (
    has_shape,
    inline,
    is_inline,
    read_mask,
    read_picture,
    resized_mask,
)
from diffattn.images.reading import in_words, say
from diffattn.jobs.recipes.settings import RecipeSettings

MARKED_SIDE = 1024  # pixels, at the most, of the picture that shows a mask


def pictures_of(recipe: RecipeSettings) -> dict[str, Image.Image]:
    """Its image and its mask, where it has them. A workflow gets them at their own size."""
    recipe.check_pictures()
    pictures = {}
    if recipe.image:
        image = pictures["image"] = read_picture(recipe.image)
        if recipe.size and not recipe.workflow and image.size != recipe.size:
            verb = "scaled" if has_shape(recipe.size, image.size) else "stretched"
            say(
                f"The picture is {verb} from {in_words(image.size)} to the `size` "
                f"{in_words(recipe.size)}."
            )
            pictures["image"] = image.resize(recipe.size, Image.Resampling.LANCZOS)
    if recipe.mask:
        size = pictures["image"].size if recipe.image else None
        try:
            pictures["mask"] = read_mask(recipe.mask, size, recipe.mask_part)
        except masks.DoubtfulMask as error:
            choices = " or ".join(error.parts)
            raise SettingError(f"{error.doubt} Set `mask_part` to {choices}.") from None
    return pictures


def as_used(recipe: RecipeSettings, used: Mapping[str, Image.Image]) -> RecipeSettings:
    """With these in place of the larger pictures that it holds. Files stay named."""

    def smaller(settings: object) -> dict[str, str]:
        held = {name: getattr(settings, name, None) for name in used}
        texts = {name: inline(used[name]) for name in used if is_inline(held[name])}
        return {name: text for name, text in texts.items() if len(text) < len(held[name] or "")}

    workflow = recipe.workflow and recipe.workflow.model_copy(update=smaller(recipe.workflow))
    return recipe.model_copy(update={**smaller(recipe), "workflow": workflow})


def marked(frames: Sequence[Image.Image], mask: Image.Image) -> list[Image.Image]:
    """An output's frames, with the part tinted that its mask was taken to mean."""
    shrink = min(1, MARKED_SIDE / max(frames[0].size))
    width, height = (max(1, round(shrink * side)) for side in frames[0].size)
    fitted = resized_mask(mask, (width, height))
    return [masks.marked(frame.resize(fitted.size), fitted) for frame in frames]


def warn_of_other_size(
    recipe: RecipeSettings, image: Image.Image | None, made: tuple[int, int]
) -> None:
    """Pipelines round sizes, and some scale a given picture to their own."""
    if recipe.size and made != recipe.size:
        reason = f"and not the `size` {in_words(recipe.size)}, which this model cannot draw"
    elif image and made != image.size:
        reason = f"and the picture was {in_words(image.size)}. Set `size` for another"
    else:
        return
    say(f"The output is {in_words(made)}, {reason}.")


def warn_of_scaled_control(given: tuple[int, int], made: tuple[int, int]) -> None:
    if given != made:
        verb = "scaled" if has_shape(made, given) else "stretched"
        say(f"The `control` picture is {verb} from {in_words(given)} to {in_words(made)}.")
