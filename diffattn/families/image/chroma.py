from typing import Any

from diffattn.families.image.flux import Flux
from diffattn.families.streams import Stream


class Chroma(Flux):
    """FLUX.1 without CLIP and the pooled vector, and with true guidance."""

    denoiser = "ChromaTransformer2DModel"
    text = ((Stream(),),)
    takes_step_hooks = False

    def checkpoint(self, config: Any) -> None:
        return None
