"""Action recognition and re-identification on clips from several cameras."""

import lazy_loader

# The names in __init__.pyi are imported on first use, because most of them need PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
