"""Electron tracks in liquid argon: transport, pixel readout, and each track's head and direction."""

import lazy_loader

# Lazy, so that `gammatpc --help` imports no JAX. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
