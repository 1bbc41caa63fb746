"""Find and steer the dimensions that decide a language model's output language.

The public names are in `__init__.pyi`. They load on first use, so `--help` imports no JAX.
"""

import lazy_loader

__version__ = "0.7.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
