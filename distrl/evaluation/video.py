"""Pictures to a video file, one at a time."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from distrl.checkpoint.atomic import require_writable, writing_atomically
from distrl.core.errors import InputError, RunError
from distrl.core.imports import require_extra
from distrl.core.specs import Array

VIDEO_PACKAGES = "av pygame-ce"
_BT709 = 1  # FFmpeg's code for its matrix, its primaries and its range alike


class _Format(NamedTuple):
    codec: str
    pixels: str
    most_fps: int  # pictures beyond that are left out, so that the clip keeps its pace
    options: dict[str, str]


_FORMATS = {
    ".mp4": _Format("libx264", "yuv420p", 60, {"preset": "veryfast"}),
    ".webm": _Format("libvpx-vp9", "yuv420p", 60, {"deadline": "realtime", "crf": "30", "b": "0"}),
    # Browsers slow a faster GIF down to 10. FFmpeg's frame differences go wrong when the palette changes.
    ".gif": _Format("gif", "pal8", 50, {"gifflags": "0"}),
}


def require_video_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--video is {path}, but should end in one of: {', '.join(_FORMATS)}.")
    require_extra("--video", "video", ["av"], VIDEO_PACKAGES)
    require_writable("--video", path)


class Video:
    """Every picture is given the size of the first."""

    def __init__(self, file: BinaryIO, path: Path, fps: float) -> None:
        import av

        self._av: Any = av
        self._path, self._format = path, _FORMATS[path.suffix.lower()]
        self._fps = Fraction(fps).limit_denominator(1001)
        self._rate = min(self._fps, Fraction(self._format.most_fps))
        with _blaming(path):
            self._container = self._av.open(file, "w", format=path.suffix[1:].lower())
            self._tower = self._container.add_stream(self._format.codec, self._rate, self._format.options)
        self._filters: Any = None
        self._size = (0, 0)
        self._offered = self._written = 0

    def is_due(self) -> bool:
        """Ask once for each of the environment's pictures, and `add` those that are."""
        self._offered += 1
        return (self._offered - 1) * self._rate >= self._written * self._fps

    def add(self, picture: Array) -> None:
        """picture: [height, width, 3] of bytes"""
        with _blaming(self._path):
            frame = self._av.VideoFrame.from_ndarray(picture, "rgb24")
            if self._filters is None:
                self._begin(frame.width, frame.height)
            frame = frame.reformat(*self._size)
            frame.pts, frame.time_base = self._written, 1 / self._rate
            self._filters.push(frame)
            self._encode_filtered()
        self._written += 1

    def finish(self) -> None:
        with _blaming(self._path):
            self._filters.push(None)
            self._encode_filtered()
            self._container.mux(self._tower.encode())
            self._container.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, self._av.FFmpegError):  # only of one that is given up
            self._container.close()

    def _begin(self, width: int, height: int) -> None:
        self._size, self._filters = (width, height), self._av.filter.Graph()
        add = self._filters.add
        source = self._filters.add_buffer(
            width=width, height=height, format="rgb24", time_base=1 / self._rate
        )
        if (
            self._format.pixels == "pal8"
        ):  # a palette for each picture, as one for all would wait for the last
            split, palette = add("split"), add("palettegen", "stats_mode=single")
            last = add("paletteuse", "new=1:dither=none")
            source.link_to(split)
            split.link_to(last, 0, 0)
            split.link_to(palette, 1, 0)
            palette.link_to(last, 0, 1)
        else:  # colour is stored for squares of four pixels
            width, height = width + width % 2, height + height % 2
            pad, scale = add("pad", f"{width}:{height}"), add("scale", "out_range=tv:out_color_matrix=bt709")
            self._filters.link_nodes(source, pad, scale, last := add("format", self._format.pixels))
            codec = self._tower.codec_context
            codec.color_range = codec.colorspace = codec.color_primaries = _BT709
        last.link_to(add("buffersink"))
        self._filters.configure()
        self._tower.width, self._tower.height, self._tower.pix_fmt = width, height, self._format.pixels

    def _encode_filtered(self) -> None:
        with contextlib.suppress(BlockingIOError, EOFError):  # there is no more for now
            while True:
                self._container.mux(self._tower.encode(self._filters.pull()))


@contextlib.contextmanager
def writing_video(path: Path, fps: float) -> Iterator[Video]:
    """The file appears when the video is whole."""
    with contextlib.ExitStack() as resources:
        with _blaming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = resources.enter_context(writing_atomically(path))
        video = resources.enter_context(contextlib.closing(Video(file, path, fps)))
        yield video
        video.finish()
        with _blaming(path):
            resources.close()


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except (OSError, ValueError, av.FFmpegError) as error:
        raise RunError(f"Cannot write the video to {path}: {error}.") from None
