from typing import Any

from diffattn.families.base import Family, TrainedSize


class Mochi(Family):
    denoiser = "MochiTransformer3DModel"
    text_first = False
    fps = 30
    usual_stride = (6, 8)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")

    def main_call(self, module: Any) -> None:
        return None  # each row attends on its own, with its padding taken out

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (28, 60, 106)  # 163 frames of 848 × 480; the configuration does not record it
