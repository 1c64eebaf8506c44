"""Attention processors that stack, for stock Hugging Face diffusers pipelines."""

import lazy_loader

# Imported on first use, so that the kernels need only torch and `diffattn --help` not even that.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
