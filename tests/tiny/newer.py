"""Stock pipelines of the newer families, with tiny random weights."""

import functools
from dataclasses import replace

import diffusers as d
import transformers as t

from tests.tiny import left_half, picture
from tests.tiny import pipelines as p
from tests.tiny.job import Job, assembled
from tests.tiny.pipelines import flow, vae
from tests.tiny.text import CHAT, T5_LENGTH, llm, llm_tokenizer, t5, t5_tokenizer, two_clips

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
WAN = {
    "num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 8,
    "ffn_dim": 16, "num_layers": 2, "rope_max_seq_len": 64,
}  # fmt: skip
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def guider(scale=2.0):
    return d.ClassifierFreeGuidance(guidance_scale=scale)


def vl_tokenizer(**options):
    tokenizer = llm_tokenizer(**options)
    tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    return tokenizer


def vl_processor(cls, patch_size, max_pixels, **options):
    class WithoutVideo(cls):
        """Every video processor needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            if name != "video_processor":
                super().check_argument_for_proper_class(name, argument)

    WithoutVideo.__name__ = cls.__name__
    size = {"shortest_edge": (2 * patch_size) ** 2, "longest_edge": max_pixels}
    pictures = t.Qwen2VLImageProcessorPil(patch_size=patch_size, size=size)
    return WithoutVideo(pictures, vl_tokenizer(**options), None, chat_template=CHAT)


def vl(cls, layers=2, **vision):
    tokenizer = vl_tokenizer()
    text = {
        "hidden_size": 16, "intermediate_size": 16, "vocab_size": len(tokenizer), "head_dim": 8,
        "num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 2,
        "initializer_range": 0.5, "bos_token_id": None, "eos_token_id": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    }  # fmt: skip
    vision |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
    return cls(
        cls.config_class(text_config=text, vision_config={**vision, "out_hidden_size": 16}, **ids)
    )


def qwen25_vl():
    return vl(t.Qwen2_5_VLForConditionalGeneration, fullatt_block_indexes=[0])


def qwen3_vl(layers=2):
    vision = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return vl(t.Qwen3VLForConditionalGeneration, layers, **vision)


def qwen3_processor():
    return vl_processor(t.Qwen3VLProcessor, 16, 512 * 512)


def byt5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return t.T5EncoderModel(t.T5Config(vocab_size=384, **sizes))


def wan_vace():
    model = d.WanVACETransformer3DModel(vace_layers=[0, 1], **WAN)
    base = p.wan()
    return d.WanVACEPipeline(base.tokenizer, base.text_encoder, base.vae, base.scheduler, model)


def wan_animate():
    model = d.WanAnimateTransformer3DModel(
        image_dim=8, added_kv_proj_dim=24, motion_encoder_channel_sizes={"4": 4, "8": 4, "16": 4},
        motion_encoder_size=16, motion_style_dim=8, motion_dim=4, motion_encoder_dim=8,
        face_encoder_hidden_dim=8, face_encoder_num_heads=2, inject_face_latents_blocks=2, **WAN,
    )  # fmt: skip
    parts = p.wan_from_picture().components | {"transformer": model}
    del parts["transformer_2"]
    return d.WanAnimatePipeline(**parts)


def ltx2():
    model = d.LTX2VideoTransformer3DModel(
        in_channels=4, out_channels=4, cross_attention_dim=16, audio_in_channels=4,
        audio_out_channels=4, audio_num_attention_heads=2, audio_attention_head_dim=4,
        audio_cross_attention_dim=8, num_layers=2, caption_channels=16, rope_type="split",
        perturbed_attn=True, **HEADS,
    )  # fmt: skip
    each = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    each |= {"num_learnable_registers": 4}
    connectors = d.LTX2TextConnectors(
        caption_channels=16, text_proj_in_factor=3, rope_type="split",
        **{f"{kind}_connector_{k}": v for kind in ("video", "audio") for k, v in each.items()},
    )  # fmt: skip
    autoencoder = d.AutoencoderKLLTX2Video(
        latent_channels=4, block_out_channels=(8,) * 4, decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    audio = d.AutoencoderKLLTX2Audio(4, num_res_blocks=1, latent_channels=2, mel_bins=8)
    gemma = (llm(t.Gemma3ForCausalLM), llm_tokenizer(bos=True))
    return d.LTX2Pipeline(flow(), autoencoder, audio, *gemma, connectors, model, None)


def hunyuan_video_15():
    model = d.HunyuanVideo15Transformer3DModel(
        in_channels=9, out_channels=4, num_layers=2, num_refiner_layers=1, text_embed_dim=16,
        text_embed_2_dim=8, image_embed_dim=8, rope_axes_dim=(2, 2, 4), task_type="t2v", **HEADS,
    )  # fmt: skip
    autoencoder = d.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1
    )
    encoder = vl(t.Qwen2_5_VLForConditionalGeneration, 3).model.language_model
    glyphs = (byt5(), t.ByT5Tokenizer())
    pipe = d.HunyuanVideo15Pipeline(
        encoder, llm_tokenizer(), model, autoencoder, flow(), *glyphs, guider()
    )
    pipe.system_message = "the cow"  # a word of the prompt, which must not be found here
    before = "<|im_start|>system\nthe cow<|im_end|>\n<|im_start|>user\n"
    pipe.prompt_template_encode_start_idx = len(pipe.tokenizer(before).input_ids)
    pipe.tokenizer_max_length, pipe.tokenizer_2_max_length = 24, 20
    pipe.vision_num_semantic_tokens = 6
    return pipe


def chroma():
    model = d.ChromaTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=16,
        axes_dims_rope=(2, 2, 4), approximator_num_channels=16, approximator_hidden_dim=16,
        approximator_layers=1, **HEADS,
    )  # fmt: skip
    return d.ChromaPipeline(flow(), vae(), t5(), t5_tokenizer(), model)


def hidream():
    model = d.HiDreamImageTransformer2DModel(
        patch_size=2, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1,
        caption_channels=[16, 16], text_emb_dim=16, axes_dims_rope=(4, 2, 2),
        max_resolution=(12, 12), llama_layers=[0, 1], **HEADS,
    )  # fmt: skip
    pipe = d.HiDreamImagePipeline(
        flow(), vae(), **two_clips(), text_encoder_3=t5(), tokenizer_3=t5_tokenizer(),
        text_encoder_4=llm(t.LlamaForCausalLM), transformer=model,
        tokenizer_4=llm_tokenizer(bos=True, eos_token="<|im_end|>"),
    )  # fmt: skip
    pipe.default_sample_size = 12  # it scales every request to the area of this square
    return pipe


def lumina2():
    model = d.Lumina2Transformer2DModel(
        sample_size=8, in_channels=4, hidden_size=16, num_layers=2, num_refiner_layers=1,
        num_attention_heads=2, num_kv_heads=1, multiple_of=16, axes_dim_rope=(4, 2, 2),
        axes_lens=(300, 32, 32), cap_feat_dim=16,
    )  # fmt: skip
    pipe = d.Lumina2Pipeline(model, flow(), vae(), llm(t.Gemma2Model), llm_tokenizer(bos=True))
    pipe.system_prompt = "the cow"  # a word of the prompt, which must not be found here
    return pipe


def qwen_image_21():
    model = d.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=2, context_in_dim=16, axes_dims_rope=(2, 2, 4),
        **HEADS,
    )  # fmt: skip
    autoencoder = d.AutoencoderKLQwenImage21(
        base_dim=4, decoder_base_dim=4, z_dim=4, dim_mult=[1] * 5, num_res_blocks=1,
        latents_mean=[0.0] * 4, latents_std=[1.0] * 4,
    )  # fmt: skip
    return d.QwenImage21Pipeline(flow(), autoencoder, qwen3_vl(), qwen3_processor(), model)


def qwen_image_edit(cls=d.QwenImageEditPipeline):
    # References are scaled to 1024² pixels, so a token spans 128² to keep them few.
    autoencoder = d.AutoencoderKLQwenImage(
        base_dim=2, z_dim=4, dim_mult=[1] * 7, num_res_blocks=0, temperal_downsample=[False] * 6,
        latents_mean=[0.0] * 4, latents_std=[1.0] * 4,
    )  # fmt: skip
    processor = vl_processor(t.Qwen2VLProcessor, 14, 84 * 84, padding_side="left")
    model = p.qwen_image().transformer
    pipe = cls(flow(), autoencoder, qwen25_vl(), vl_tokenizer(), processor, model)
    before = "".join(pipe.prompt_template_encode.partition("<|im_start|>user\n")[:2])
    pipe.prompt_template_encode_start_idx = len(pipe.tokenizer(before).input_ids)
    return pipe


def flux3(processor=qwen3_processor, layers=2, layers_read=2):
    model = d.Flux3Transformer2DModel(
        in_channels=16, cond_in_channels=16, num_layers=1, num_single_layers=2,
        joint_attention_dim=16 * layers_read, timestep_channels=8, axes_dims_rope=(2, 2, 2, 2),
        **HEADS,
    )  # fmt: skip
    # The stock stride, which the reference's preprocessing assumes.
    autoencoder = d.AutoencoderKLFlux2(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    parts = {"transformer": model, "vae": autoencoder, "guider": guider()}
    parts |= {"text_encoder": qwen3_vl(layers), "tokenizer": processor()}
    return assembled(d.Flux3ModularPipeline, parts)


def minimax_h3():
    model = d.MiniMaxH3Transformer3DModel(
        hidden_size=16, num_layers=2, num_refiner_layers=1, ffn_dim=16, text_dim=16, freq_dim=8,
        time_embed_hidden_dim=16, time_embed_dim=8, rope_freq_dim=1, **HEADS,
    )  # fmt: skip
    parts = {
        "transformer": model,
        "text_encoder": qwen3_vl(layers=51),  # it reads the 50th, which must not be the last
        "tokenizer": vl_tokenizer(),
        "processor": qwen3_processor(),
        "scheduler": d.MiniMaxH3Scheduler(),
        "audio_scheduler": d.MiniMaxH3Scheduler(shift=3.0),
    }
    return assembled(d.MiniMaxH3ModularPipeline, parts, decodes=False)


_TEXT = {"guidance_scale": 2.0, "max_sequence_length": T5_LENGTH}
_PICTURE = {"height": 20, "width": 28, **_TEXT}
_WAN = {"height": 48, "width": 80, **_TEXT}
_TRUE_CFG = {"true_cfg_scale": 2.0, "negative_prompt": " "}  # guidance is off without a negative
_EDIT = {"height": 640, "width": 896, **_TRUE_CFG}
_CLIP = [picture(80, 48).rotate(10 * n) for n in range(9)]

_vace = Job(
    wan_vace, _WAN | {"num_frames": 9, "video": _CLIP, "mask": [left_half(80, 48)] * 9}, (3, 3, 5),
    takes_list=False,
)  # fmt: skip
# It takes even numbers of tokens only.
_qwen_21 = Job(qwen_image_21, {"height": 64, "width": 96, **_TRUE_CFG}, (1, 4, 6))
_flux3 = Job(
    flux3, {"height": 80, "width": 112, "text_encoder_out_layers": (1, 2)}, (1, 5, 7),
    takes_list=False,
)  # fmt: skip


def _with(job, **arguments):
    return replace(job, arguments=job.arguments | arguments)


NEWER = {
    "wan vace": _vace,
    "wan vace with a reference": _with(_vace, reference_images=[picture(48, 48)]),
    "wan animate": Job(
        wan_animate,
        _WAN | {
            "image": picture(80, 48), "pose_video": _CLIP, "segment_frame_length": 9,
            "face_video": [frame.resize((16, 16)) for frame in _CLIP], "max_sequence_length": 512,
        },
        (3, 3, 5),
    ),
    "ltx-2": Job(
        ltx2,
        _TEXT | {
            "height": 96, "width": 160, "num_frames": 17, "stg_scale": 1.0, "modality_scale": 2.0,
            "spatio_temporal_guidance_blocks": [1],
        },
        (3, 3, 5),
    ),
    "hunyuan video 1.5": Job(
        hunyuan_video_15, {"height": 48, "width": 80, "num_frames": 9}, (3, 3, 5)
    ),
    "chroma": Job(chroma, _PICTURE, (1, 5, 7)),
    "hidream": Job(hidream, _PICTURE, (1, 5, 7)),
    "lumina 2": Job(
        lumina2, _PICTURE | {"height": 80, "width": 112, "max_sequence_length": 32}, (1, 5, 7)
    ),
    "qwen-image 2.1": _qwen_21,
    "qwen-image 2.1 with a reference": _with(_qwen_21, image=picture(64, 64), output_resolution=64),
    "qwen-image-edit": Job(
        qwen_image_edit, _EDIT | {"image": picture(64, 64)}, (1, 5, 7), takes_list=False
    ),
    "qwen-image-edit plus": Job(
        functools.partial(qwen_image_edit, d.QwenImageEditPlusPipeline),
        _EDIT | {"image": [picture(64, 64), picture(128, 32)]}, (1, 5, 7), takes_list=False,
    ),
    "klein-kv": Job(
        functools.partial(p.flux2, d.Flux2KleinKVPipeline, "right"),
        {
            "height": 20, "width": 28, "max_sequence_length": 28, "text_encoder_out_layers": (1,),
            "image": picture(64, 64),
        },
        (1, 5, 7), takes_negative=False,
    ),
    "flux3": _flux3,
    "flux3 with a reference": _with(_flux3, image=picture(96, 64)),
    # Five seconds are the least that it makes, and its count of steps includes the last sigma.
    "minimax h3": Job(
        minimax_h3, {"height": 64, "width": 96, "num_frames": 124, "num_inference_steps": 3},
        (37, 2, 3), takes_negative=False, takes_list=False,
    ),
}  # fmt: skip
