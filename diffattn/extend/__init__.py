"""The classes and functions for writing a processor or a workflow. The built-in ones use them too.

See docs/guide/extending.md.
"""

import lazy_loader

# Imported on first use, so that reading a recipe does without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
