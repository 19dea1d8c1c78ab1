"""The largest things that fedcv takes. Each is checked before the memory for it is asked for."""

from typing import NamedTuple

from fedcv.errors import require


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, what: str, count: float) -> None:
        require(count <= self.most, f"{what}: {count:,.0f} {self.unit} are too many. The limit is {self.most:,}.")


TEXT_BYTES = Limit(10**9, "bytes of text")
YAML_BYTES = Limit(10**7, "bytes of YAML")
VIEW_VALUES = Limit(2 * 10**9, "values as dense matrices")
CLIP_PIXELS = Limit(10**9, "pixels in a clip's sampled frames")
CLIP_VALUES = Limit(10**8, "values in a clip's features")
FRAMES = Limit(10**4, "frames of a clip")
PARAMETERS = Limit(4 * 10**9, "parameters")
BLOCKS = Limit(1000, "blocks")
CLUSTERS = Limit(1000, "clusters")
SCATTER_WIDTH = Limit(12_000, "features for a matrix of their products")
HEAD_WEIGHTS = Limit(2 * 10**7, "weights in a head on fixed features")
HELD_FEATURES = Limit(10**9, "features at one client")
BASIS_VALUES = Limit(2 * 10**8, "values in its principal directions")
