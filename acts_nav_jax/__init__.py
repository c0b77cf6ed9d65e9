"""Navigation through tracking detectors: which surfaces does a track cross?"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
