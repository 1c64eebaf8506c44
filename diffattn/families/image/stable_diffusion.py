from diffattn.families.base import Family, Kind, Part, UNet
from diffattn.families.streams import SECOND_STREAM, Arguments, Request, Stream
from diffattn.protocols import Denoiser


class _SecondClip(Stream):
    """SDXL's second encoder. The refiner has no other, and gives this one its first prompt."""

    def argument_in(self, request: Request) -> str:
        return "prompt" if getattr(request.pipe, "tokenizer", None) is None else self.argument


class StableDiffusion(UNet):
    """SD 1.5, SD 2 and SDXL. SDXL's two CLIPs are joined on channels."""

    denoiser = "UNet2DConditionModel"
    text = ((Stream(), _SecondClip("tokenizer_2", "text_encoder_2", "prompt_2")),)
    encoded = ("encoder_hidden_states", None, "text_embeds")
    controlnet = "ControlNetModel"

    def is_guided(self, request: Request) -> bool:
        if hasattr(request.pipe, "get_views"):  # the panorama pipeline, whose own flag is never set
            return request.arguments["guidance_scale"] > 1
        return super().is_guided(request)

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        changed = dict(super().with_text(inputs, text))
        if (pooled := changed.pop("text_embeds", None)) is not None:  # SDXL
            added = inputs["added_cond_kwargs"]
            changed["added_cond_kwargs"] = {**added, "text_embeds": pooled.to(added["text_embeds"])}
        return changed


class StableDiffusion3(Family):
    """SD3 and SD3.5: two CLIPs joined on channels, then T5, all after the picture."""

    denoiser = "SD3Transformer2DModel"
    text = ((Stream(), SECOND_STREAM), (Stream("tokenizer_3", "text_encoder_3", "prompt_3"),))
    text_first = False
    encoded = ("encoder_hidden_states", None, "pooled_projections")
    patch_ends = ("pos_embed", "proj_out")

    def kind(self, name: str, model: Denoiser) -> Kind:
        return "self" if name.endswith("attn2") else "joint"

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        is_skip_layer_guidance = evaluation > 0
        return ("perturbed",) if is_skip_layer_guidance else super().parts(request, 0, 0)
