"""Reading, cropping and scaling a recipe's pictures, and storing them with its output."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from diffattn.errors import error_field
from diffattn.families import family_in
from diffattn.images import masks
from diffattn.images.pictures import (
    cropped,
    has_shape,
    inline,
    is_inline,
    read_mask,
    read_picture,
    resized_mask,
)
from diffattn.images.reading import size_text, using_options, warn_once
from diffattn.images.regions import Region
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Recipe
from diffattn.workflows.sizes import at_usual_area, shape_for, trained_size

MARKED_SIDE = 1024  # the longest side, in pixels, of the picture that shows a mask


def pictures_of(recipe: Recipe) -> dict[str, Image.Image]:
    """Read a recipe's image and mask, where it has them, and crop them to the shape of its `size`.

    A workflow gets them at their own resolution. Otherwise the image is scaled to that size.
    """
    recipe.check_pictures()
    with error_field("image"):
        pictures = {"image": read_picture(recipe.image)} if recipe.image else {}
    if recipe.mask:
        size = pictures["image"].size if recipe.image else None
        with error_field("mask"):
            try:
                pictures["mask"] = read_mask(recipe.mask, size, recipe.mask_part)
            except masks.DoubtfulMask as error:
                raise error.naming("`mask_part`") from None
    if not (recipe.image and recipe.size):
        return pictures
    nouns = {"image": "picture", "mask": "mask"}
    shape = shape_for(recipe.workflow, pictures["image"].size, recipe.size)
    with error_field("mask"):  # which a crop may leave empty
        pictures = {name: cropped(each, shape, nouns[name]) for name, each in pictures.items()}
    if not recipe.workflow and (image := pictures["image"]).size != recipe.size:
        verb = "scaled" if has_shape(image.size, recipe.size) else "stretched"
        warn_once(
            f"The picture is {verb} from {size_text(image.size)} to the `size` "
            f"{size_text(recipe.size)}."
        )
        pictures["image"] = image.resize(recipe.size, Image.Resampling.LANCZOS)
    return pictures


def with_fitting_size(pipe: Pipeline, recipe: Recipe, parameters: Mapping[str, Any]) -> Recipe:
    """Return the recipe with an unset `size` chosen so that no input picture gets stretched.

    If the input picture will be cropped to fit the size, the processors' region masks are cropped
    to match. `parameters` are those of the pipeline's call.
    """
    sources = [x for x in (recipe.image, recipe.control and recipe.control.image) if x]
    if not sources or recipe.fit == "stretch":
        return recipe
    with using_options(recipe, quiet=True):  # `pictures_of` gives the warnings
        sizes = [read_picture(each, is_data=True).size for each in sources]
    if not recipe.size and not (recipe.workflow and recipe.image):
        recipe = recipe.changed(size=_size_for(pipe, sizes, parameters, bool(recipe.control)))
    if not recipe.size or has_shape(sizes[0], recipe.size):
        return recipe
    shapes = sizes[0], shape_for(recipe.workflow, sizes[0], recipe.size)

    def crop(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: crop(each) for key, each in value.items()}
        return value.cropped(*shapes) if isinstance(value, Region) else value

    stack = []
    for each in recipe.processors:
        changes = {name: new for name, value in each if (new := crop(value)) != value}
        stack.append(each.model_copy(update=changes) if changes else each)
    return recipe.changed(processors=stack)


def _size_for(
    pipe: Pipeline, sizes: Sequence[tuple[int, int]], parameters: Mapping[str, Any], is_guided: bool
) -> tuple[int, int] | None:
    """Return a (width, height) for the output that suits input pictures of these `sizes`.

    Return None if the pipeline's default size will do. `is_guided` says whether one of the pictures
    is a control picture.
    """
    own: tuple[int, int] | None
    size: tuple[int, int] | None
    if "num_frames" in parameters and "width" in parameters:  # clips are trained on few shapes
        size = parameters["width"].default, parameters["height"].default
        own = size = size if isinstance(size[0], int) else trained_size(pipe)
    elif "num_frames" in parameters or not (is_guided or "strength" in parameters):
        return None  # it follows the picture's shape, or only looks at the picture
    elif hasattr(pipe, "unet"):  # these draw at the picture's own size, rounded down
        stride = family_in(pipe).vae_stride(pipe)[1]
        width, height = (max(1, side // stride) * stride for side in sizes[0])
        own = size = width, height
    else:
        own, size = trained_size(pipe), at_usual_area(pipe, sizes[0])
    return None if own and all(has_shape(each, own) for each in sizes) else size


def cropped_guides(
    recipe: Recipe, arguments: Mapping[str, Any], control: str | None
) -> dict[str, Image.Image]:
    """Return the control, mask and last-frame arguments, cropped to the output's aspect ratio.

    `control` names the argument that takes the recipe's `control` picture.
    """
    if not (shape := arguments["image"].size if recipe.image else recipe.size):
        return {}
    nouns = {name: f"`{name}`" for name in ("last_image", "mask_image")}
    nouns |= {control: "`control` picture"} if control and recipe.control else {}
    given = (name for name in nouns if isinstance(arguments.get(name), Image.Image))
    return {name: cropped(arguments[name], shape, nouns[name]) for name in given}


def with_smaller_pictures(recipe: Recipe, used: Mapping[str, Image.Image]) -> Recipe:
    """Return the recipe with its embedded pictures replaced by those in `used`, where smaller.

    `used` maps a setting's name to the picture as the pipeline got it, after cropping and scaling.
    """

    def smaller(settings: object) -> dict[str, str]:
        held = {name: getattr(settings, name, None) for name in used}
        texts = {name: inline(used[name]) for name in used if is_inline(held[name])}
        return {name: text for name, text in texts.items() if len(text) < len(held[name] or "")}

    workflow = recipe.workflow and recipe.workflow.model_copy(update=smaller(recipe.workflow))
    return recipe.model_copy(update={**smaller(recipe), "workflow": workflow})


def marked(frames: Sequence[Image.Image], mask: Image.Image) -> list[Image.Image]:
    """Return an output's frames with the masked area tinted, to show how the mask was read."""
    shrink = min(1, MARKED_SIDE / max(frames[0].size))
    width, height = (max(1, round(shrink * side)) for side in frames[0].size)
    small = resized_mask(mask, (width, height))
    return [masks.marked(frame.resize(small.size), small) for frame in frames]


def warn_of_resizing(
    recipe: Recipe, image: Image.Image | None, control: Image.Image | None, size: tuple[int, int]
) -> None:
    """Warn if the output's `size` differs from the one asked for, or from that of its pictures."""
    start = f"The output is {size_text(size)}, and"
    if recipe.size and size != recipe.size:
        warn_once(f"{start} not the `size` {size_text(recipe.size)}, which this model cannot draw.")
    elif image and size != image.size:
        warn_once(f"{start} the picture was {size_text(image.size)}. Set `size` for another.")
    if control and size != control.size:
        verb = "scaled" if has_shape(size, control.size) else "stretched"
        warn_once(
            f"The `control` picture is {verb} from {size_text(control.size)} to {size_text(size)}."
        )
