"""Stock pipelines, with tiny random weights, of families that have no description of their own."""

import diffusers as d
import torch
import transformers as t

from tests.tiny import pipelines as p
from tests.tiny.job import Job
from tests.tiny.newer import HEADS, WAN, byt5, guider, qwen25_vl, vl, vl_processor, vl_tokenizer
from tests.tiny.pipelines import ddim, flow, vae
from tests.tiny.text import (
    NEGATIVE,
    T5_LENGTH,
    clip,
    clip_tokenizer,
    llm,
    llm_tokenizer,
    t5,
    t5_tokenizer,
)

LATENTS = {"in_channels": 4, "out_channels": 4}
LIKE_FLUX = {
    "in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16,
    "axes_dims_rope": (2, 2, 4), **HEADS,
}  # fmt: skip
COGVIEW = {
    "num_layers": 2, "text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 2,
    "pos_embed_max_size": 16, "sample_size": 8, **LATENTS, **HEADS,
}  # fmt: skip


def before_the_prompt(tokenizer, template):
    return len(tokenizer(template.partition("{}")[0]).input_ids)


def aura_flow():
    model = d.AuraFlowTransformer2DModel(
        sample_size=8, num_mmdit_layers=1, num_single_dit_layers=1, joint_attention_dim=16,
        caption_projection_dim=16, pos_embed_max_size=256, **HEADS,
    )  # fmt: skip
    for name, weight in model.named_parameters():
        if ".norm1" in name:  # its gates have no bias, and start almost shut
            weight.data *= 20
    return d.AuraFlowPipeline(t5_tokenizer(), t5(t.UMT5EncoderModel), vae(), model, flow())


def bria():
    model = d.BriaTransformer2DModel(**LIKE_FLUX)
    return d.BriaPipeline(model, flow(), vae(), t5(), t5_tokenizer())


def cogview3_plus():
    model = d.CogView3PlusTransformer2DModel(**COGVIEW)
    return d.CogView3PlusPipeline(t5_tokenizer(), t5(), vae(), model, d.CogVideoXDDIMScheduler())


def cogview4():
    model = d.CogView4Transformer2DModel(rope_axes_dim=(16, 16), **COGVIEW)
    tokenizer = llm_tokenizer(bos=True, padding_side="left")
    return d.CogView4Pipeline(tokenizer, llm(), vae(), model, flow())


def lumina():
    model = d.LuminaNextDiT2DModel(
        sample_size=8, hidden_size=16, num_layers=2, num_attention_heads=2, num_kv_heads=1,
        multiple_of=16, cross_attention_dim=16,
    )  # fmt: skip
    return d.LuminaPipeline(model, flow(), None, llm(t.GemmaModel), llm_tokenizer(bos=True))


def skyreels_v2():
    base, model = p.wan(), d.SkyReelsV2Transformer3DModel(**WAN)
    return d.SkyReelsV2Pipeline(base.tokenizer, base.text_encoder, model, base.vae, base.scheduler)


def allegro():
    model = d.AllegroTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, cross_attention_dim=24,
        sample_height=8, sample_width=8, sample_frames=3, caption_channels=16,
    )  # fmt: skip
    return d.AllegroPipeline(t5_tokenizer(), t5(), None, model, ddim())


class PassThrough(torch.nn.Module):
    """Cosmos does not run without a safety checker."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def cosmos():
    model = d.CosmosTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, text_embed_dim=16,
        adaln_lora_dim=4, max_size=(8, 32, 32), **LATENTS,
        concat_padding_mask=False,  # resizing the mask needs torchvision
    )  # fmt: skip
    scheduler = d.EDMEulerScheduler(sigma_max=2)
    return d.CosmosTextToWorldPipeline(t5(), t5_tokenizer(), model, None, scheduler, PassThrough())


def prx():
    model = d.PRXTransformer2DModel(
        in_channels=4, context_in_dim=16, hidden_size=16, num_heads=2, depth=2, axes_dim=[4, 4]
    )
    return d.PRXPipeline(model, flow(), t5(), t5_tokenizer(model_max_length=T5_LENGTH), vae())


def ovis_image():
    model = d.OvisImageTransformer2DModel(out_channels=16, **LIKE_FLUX)
    pipe = d.OvisImagePipeline(flow(), vae(), llm(), llm_tokenizer(), model)
    before = f"<|im_start|>user\n{pipe.system_prompt.rstrip()}"
    pipe.user_prompt_begin_id = before_the_prompt(pipe.tokenizer, before)
    return pipe


def sana_video():
    model = d.SanaVideoTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, num_cross_attention_heads=2,
        cross_attention_head_dim=12, cross_attention_dim=24, caption_channels=16, sample_size=8,
        rope_max_seq_len=64,
    )  # fmt: skip
    gemma = (llm_tokenizer(bos=True), llm(t.Gemma2Model))
    return d.SanaVideoPipeline(*gemma, p.wan().vae, model, flow())


def longcat_image():
    model = d.LongCatImageTransformer2DModel(**LIKE_FLUX | {"in_channels": 64})
    processor = vl_processor(t.Qwen2VLProcessor, 14, 84 * 84)
    pipe = d.LongCatImagePipeline(flow(), vae(), qwen25_vl(), vl_tokenizer(), processor, model)
    pipe.tokenizer_max_length = T5_LENGTH
    return pipe


def hunyuan_image():
    model = d.HunyuanImageTransformer2DModel(
        num_layers=1, num_single_layers=1, num_refiner_layers=1, text_embed_dim=16,
        text_embed_2_dim=8, rope_axes_dim=(4, 4), **LATENTS, **HEADS,
    )  # fmt: skip
    text = (vl(t.Qwen2_5_VLForConditionalGeneration, 3), llm_tokenizer(), byt5(), t.ByT5Tokenizer())
    guiders = [d.AdaptiveProjectedMixGuidance(guidance_scale=2.0) for _ in range(2)]
    pipe = d.HunyuanImagePipeline(flow(), None, *text, model, *guiders)
    start = before_the_prompt(pipe.tokenizer, pipe.prompt_template_encode)
    pipe.prompt_template_encode_start_idx = start
    pipe.tokenizer_max_length, pipe.tokenizer_2_max_length = T5_LENGTH, 20
    return pipe


def motif_video():
    model = d.MotifVideoTransformer3DModel(
        num_layers=1, num_single_layers=1, text_embed_dim=16, rope_axes_dim=(2, 2, 4), **HEADS
    )
    return d.MotifVideoPipeline(flow(), p.wan().vae, t5(), t5_tokenizer(), model, guider())


def easy_animate():
    model = d.EasyAnimateTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, patch_size=2, sample_width=8,
        sample_height=8, num_layers=2, mmdit_layers=2, time_embed_dim=8, text_embed_dim=16,
        **LATENTS,
    )  # fmt: skip
    autoencoder = d.AutoencoderKLMagvit(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    return d.EasyAnimatePipeline(autoencoder, qwen25_vl(), llm_tokenizer(), model, flow())


def kandinsky5():
    model = d.Kandinsky5Transformer3DModel(
        in_text_dim=16, in_text_dim2=16, time_dim=8, model_dim=16, ff_dim=16, num_text_blocks=1,
        num_visual_blocks=2, axes_dims=(2, 2, 4),
    )  # fmt: skip
    processor, pooled = vl_processor(t.Qwen2VLProcessor, 14, 84 * 84), (clip(), clip_tokenizer())
    pipe = d.Kandinsky5T2VPipeline(model, None, qwen25_vl(), processor, *pooled, flow())
    start = before_the_prompt(processor.tokenizer, pipe.prompt_template)
    pipe.prompt_template_encode_start_idx = start
    return pipe


def ernie_image():
    model = d.ErnieImageTransformer2DModel(
        hidden_size=16, num_attention_heads=2, num_layers=2, ffn_hidden_size=16, in_channels=16,
        out_channels=16, text_in_dim=16, rope_axes_dim=(2, 2, 4),
    )  # fmt: skip
    return d.ErnieImagePipeline(model, p.flux2().vae, llm(), llm_tokenizer(bos=True), flow())


def latte():
    model = d.LatteTransformer3DModel(
        in_channels=4, out_channels=8, num_layers=2, cross_attention_dim=16, sample_size=8,
        patch_size=2, norm_type="ada_norm_single", num_embeds_ada_norm=1000, caption_channels=16,
        video_length=3, **HEADS,
    )  # fmt: skip
    return d.LattePipeline(t5_tokenizer(), t5(), None, model, ddim())


def kandinsky3():
    model = d.Kandinsky3UNet(
        time_embedding_dim=8, groups=2, attention_head_dim=8, layers_per_block=2,
        block_out_channels=(16, 32), cross_attention_dim=16, encoder_hid_dim=16,
    )  # fmt: skip
    scheduler = d.DDPMScheduler(clip_sample=False, beta_end=0.002)
    return d.Kandinsky3Pipeline(t5_tokenizer(), t5(), model, scheduler, None)


_GUIDED = {"guidance_scale": 2.0}
_WINDOW = {"max_sequence_length": T5_LENGTH}
_SMALL = {"height": 20, "width": 28, **_GUIDED}
_LARGE = {"height": 80, "width": 112, **_GUIDED}
_FRAME = {"height": 48, "width": 80}
_VIDEO = {**_FRAME, **_GUIDED, "num_frames": 9}
_NEGATIVE = {"negative_prompt": NEGATIVE}  # where the default is missing, or too long
_RAW, _UNBINNED = {"clean_caption": False}, {"use_resolution_binning": False}
PICTURE, VIDEO = (1, 5, 7), (3, 3, 5)

UNDESCRIBED = {
    "auraflow": Job(aura_flow, _SMALL | _WINDOW, PICTURE),
    "bria": Job(bria, _SMALL | _WINDOW | {"height": 24, "width": 40}, (1, 6, 10)),
    "cogview3 plus": Job(cogview3_plus, _SMALL | _WINDOW | {"height": 24, "width": 40}, (1, 6, 10)),
    "cogview4": Job(cogview4, _SMALL | {"height": 16, "width": 32}, (1, 4, 8)),
    "lumina": Job(lumina, _LARGE | _WINDOW | _RAW, PICTURE),
    "skyreels v2": Job(skyreels_v2, _VIDEO | _WINDOW, VIDEO),
    "allegro": Job(allegro, _VIDEO | _WINDOW | _RAW, VIDEO),
    "cosmos": Job(cosmos, _VIDEO | _WINDOW | _NEGATIVE | {"num_frames": 17}, VIDEO),
    "prx": Job(prx, _SMALL | _UNBINNED, PICTURE, takes_list=False),
    "ovis-image": Job(ovis_image, _SMALL | {"max_sequence_length": 16}, PICTURE),
    "sana video": Job(
        sana_video,
        _GUIDED | _WINDOW | _UNBINNED | {"height": 64, "width": 96, "frames": 9},
        (3, 4, 6),
    ),
    "longcat-image": Job(longcat_image, _SMALL | {"enable_prompt_rewrite": False}, PICTURE),
    "hunyuan image": Job(hunyuan_image, {"height": 128, "width": 192}, (1, 4, 6)),
    "motif video": Job(motif_video, _FRAME | _WINDOW | {"num_frames": 9}, VIDEO),
    "easyanimate": Job(easy_animate, _VIDEO | _NEGATIVE, VIDEO),
    "kandinsky 5": Job(kandinsky5, _VIDEO | _NEGATIVE | {"max_sequence_length": 24}, VIDEO),
    "ernie-image": Job(ernie_image, _SMALL | {"use_pe": False}, PICTURE),
    "latte": Job(latte, _FRAME | _GUIDED | _RAW | {"video_length": 3}, VIDEO),
    "kandinsky 3": Job(kandinsky3, _GUIDED | {"height": 64, "width": 128}, (1, 8, 16)),
}
