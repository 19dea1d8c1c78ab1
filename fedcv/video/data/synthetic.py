"""The demo's data: synthetic video files and their manifest, which then go through the same pipeline as real ones."""

from itertools import product
from pathlib import Path
from typing import Any

import av
import numpy as np
from filelock import FileLock

from fedcv.errors import require_positive
from fedcv.storage.files import replacing, write_text
from fedcv.system.console import progress, say
from fedcv.video.data.clips import ClipDataModule
from fedcv.video.data.figures import ACTIONS, Camera, perform

_RENDER_VERSION = 1  # raise it whenever the pictures change


class SyntheticClips(ClipDataModule):
    """Rendered stick figures, which perform eight actions in front of several virtual cameras. It is not real footage.

    Args:
        cameras: How many cameras, named 1, 2, and so on. They stand in that order on a half circle.
        subjects: How many figures, named s1, s2, and so on. Each performs every action once.
    """

    def __init__(self, *, cameras: int = 5, subjects: int = 12, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive("data", cameras=cameras, subjects=subjects)
        self._cameras, self._subjects = cameras, subjects
        self._renders = self.path is None
        self._folder = self.cache_dir / f"synthetic-v{_RENDER_VERSION}-{cameras}x{subjects}"
        self.path = self.path or self._folder / "clips.csv"

    def prepare_data(self) -> None:
        if self._renders:
            say(f"This data is synthetic: rendered stick figures, kept in {self._folder}.")
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock"):
                _render(self._folder, self._cameras, self._subjects)

    def remarks(self) -> dict[str, str]:
        return super().remarks() | ({"data": "synthetic"} if self._renders else {})

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "synthetic": self._renders}


def write_video(path: Path, frames: np.ndarray, rate: int = 12) -> None:
    with replacing(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=rate, options={"qmin": "2", "qmax": "2", "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        scaler = av.video.reformatter.VideoReformatter()
        for frame in frames:
            picture = scaler.reformat(av.VideoFrame.from_ndarray(frame, format="rgb24"), format="yuv420p")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def _render(folder: Path, cameras: int, subjects: int) -> None:
    """Write the clips that are missing, and the manifest."""
    rig = [Camera(angle, np.random.default_rng([0, i])) for i, angle in enumerate(np.linspace(-1.3, 1.3, cameras))]
    takes = list(product(range(1, subjects + 1), enumerate(ACTIONS), range(1, cameras + 1)))
    names = {take: f"s{take[0]}_{take[1][1]}_cam{take[2]}.mp4" for take in takes}
    missing = [take for take in takes if not (folder / names[take]).exists()]
    with progress("Rendering clips", len(missing), enabled=bool(missing)) as advance:
        for take in missing:
            subject, (number, action), camera = take
            looks = np.random.default_rng([1, subject])
            # The same seed for every camera: they all film one performance.
            bones = perform(action, looks.uniform(0.88, 1.08), np.random.default_rng([2, subject, number]))
            noise = np.random.default_rng([3, subject, number, camera])
            write_video(folder / names[take], rig[camera - 1].film(bones, tuple(looks.integers(0, 90, 3)), noise))
            advance()
    rows = [f"{names[take]},{take[2]},{take[1][1]},s{take[0]}\n" for take in takes]
    write_text(folder / "clips.csv", "path,camera,label,subject\n" + "".join(rows))
