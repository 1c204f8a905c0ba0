"""Write pictures as a GIF or an MP4. The file appears, whole, when the ``with`` block ends well."""

import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.extras import require_extra
from sb3_a2c_variants.common.system import replacing
from sb3_a2c_variants.study.folder import write_file

_MAX_GIF_PIXELS = 10**9  # Pillow holds them all in memory.


def clip_for(path: Path) -> "Gif | Mp4":
    kinds: dict[str, type[Gif | Mp4]] = {".gif": Gif, ".mp4": Mp4}
    if path.suffix.lower() not in kinds or path.is_dir():
        raise SettingsError(f"cannot write a clip as {path.name}. Name a .gif or .mp4 file.")
    return kinds[path.suffix.lower()](path)


class Gif:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames: list[Image.Image] = []
        self._milliseconds: list[int] = []

    def add(self, picture: np.ndarray, fps: float) -> None:
        count = len(self._frames)
        if count * picture.shape[0] * picture.shape[1] > _MAX_GIF_PIXELS:
            raise SettingsError(f"{count:,} frames of this size are too many for a GIF. Write an .mp4 file.")
        self._frames.append(Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE))
        # A GIF counts in hundredths of a second. Rounding each frame's end keeps the true speed.
        self._milliseconds.append(10 * (round(100 * (count + 1) / fps) - round(100 * count / fps)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: Any) -> None:
        if error is None:
            first, *rest = self._frames
            with replacing(self._path) as file:
                first.save(file, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)


class Mp4:
    def __init__(self, path: Path) -> None:
        require_extra("video", "MP4", "imageio_ffmpeg")
        self._path = path
        self._encoder: Any = None

    def add(self, picture: np.ndarray, fps: float) -> None:
        from imageio_ffmpeg import write_frames

        # H.264 needs even sides.
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], "edge")
        if self._encoder is None:
            self._encoder = write_frames(str(self._draft), picture.shape[1::-1], fps=fps, macro_block_size=2)
            self._encoder.send(None)
        self._encoder.send(picture)

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self._draft = Path(self._folder.name, "clip.mp4")
        return self

    def __exit__(self, error: type | None, *_: Any) -> None:
        with self._folder:
            if self._encoder is not None:
                self._encoder.close()
            if error is None:
                if not self._draft.is_file() or not self._draft.stat().st_size:
                    raise OSError(f"ffmpeg wrote nothing for {self._path}. Its own message is above.")
                write_file(self._path, self._draft.read_bytes())
