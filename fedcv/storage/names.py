"""The names under which classes are stored.

Models, and the keys of cached latents, name a class by its module path. A class keeps the name that it was first stored
under, wherever its code lives now.
"""

_HOMES = {
    "fedclust.joined": "fedclust.models.joined",
    "fedclust.spectral": "fedclust.models.spectral",
    "fedcv.video.action": "fedcv.video.models.action",
    "fedcv.video.encoders": "fedcv.video.encoders.basic",
    "fedcv.video.pretrained": "fedcv.video.encoders.pretrained",
    "fedcv.video.reid": "fedcv.video.models.reid",
}
"""Each stored module path that differs from today's."""
_STORED = {home: stored for stored, home in _HOMES.items()}


def stored_name(cls: type) -> str:
    return f"{_STORED.get(cls.__module__, cls.__module__)}.{cls.__qualname__}"


def home_of(name: str) -> tuple[str, str]:
    """The module that holds a stored class today, and the class's name in it."""
    module, _, attribute = name.rpartition(".")
    return _HOMES.get(module, module), attribute
