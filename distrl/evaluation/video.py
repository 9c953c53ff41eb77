"""Films an environment to a video file, without changing what happens in it."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.checkpoint.atomic import require_writable, writing_atomically
from distrl.core.errors import InputError, RunError, blame_environment
from distrl.core.imports import require_extra
from distrl.core.specs import Array
from distrl.envs.batched import BatchedSimulator
from distrl.envs.seeding import generators_restored
from distrl.envs.source import EnvSource

_PACKAGES = "av pygame-ce"
_RENDER_MODE = "rgb_array"
_DEFAULT_FPS = 30.0
_MAX_SIDE = 8192  # pixels
_BT709 = 1  # FFmpeg's code for its matrix, its primaries and its range alike


class _Format(NamedTuple):
    codec: str
    pixels: str
    max_fps: int  # frames beyond that are dropped, so that the video keeps its speed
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
    require_extra("--video", "video", ["av"], _PACKAGES)
    require_writable("--video", path)


class RenderError(InputError):
    """The environment cannot be rendered here."""


class Camera:
    def __init__(self, env: Any, name: str, video: "_VideoWriter") -> None:
        self._env, self._name, self._video = env, name, video

    def capture(self) -> None:
        """Call it after each reset and each step."""
        if self._video.is_due():
            with generators_restored(self._env):  # in case render() draws random numbers
                self._video.add(self._checked(self._render()))

    def _render(self) -> Any:
        try:
            return self._env.render()
        except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            fix = f"Run `pip install {_PACKAGES}`." if "pygame" in str(error) else "Install it."
            raise RenderError(f"env '{self._name}' needs a package to draw: {error}. {fix}") from None
        except Exception as error:
            if not hasattr(self._env.unwrapped, "mujoco_renderer"):
                raise
            raise RenderError(
                f"MuJoCo cannot draw here ({error}). With no display, set MUJOCO_GL=egl on a GPU, or else "
                "install OSMesa (libosmesa6 on Debian) and set MUJOCO_GL=osmesa."
            ) from None

    def _checked(self, picture: Any) -> Array:
        shape, dtype = getattr(picture, "shape", ()), getattr(picture, "dtype", None)
        if dtype != np.uint8 or shape[2:] not in ((3,), (4,)) or 0 in shape or max(shape) > _MAX_SIDE:
            found = f"{dtype} of shape {list(shape)}" if shape else type(picture).__name__
            raise RenderError(
                f"env '{self._name}': render() gave {found}, but a video needs uint8 of shape "
                f"[height, width, 3], at most {_MAX_SIDE} pixels a side."
            )
        return np.ascontiguousarray(picture[:, :, :3])


def rendering_factory(source: EnvSource) -> Callable[[], Any]:
    """Returns a function that makes the environment with the render mode `rgb_array`."""
    with blame_environment(source.name), contextlib.closing(source.single()) as env:
        mode, modes = getattr(env, "render_mode", None), getattr(env, "metadata", {}).get("render_modes")
    if mode == _RENDER_MODE:
        return source.single
    if _RENDER_MODE not in (modes or ()):
        raise InputError(
            f"env '{source.name}' draws no pictures: its metadata['render_modes'] is {modes or []}. For a "
            f"video it needs '{_RENDER_MODE}' there, and a render() that returns the picture."
        )
    if source.takes("render_mode"):
        return source.with_arguments(render_mode=_RENDER_MODE).single

    def with_mode_set() -> Any:  # for a callable such as `lambda: gymnasium.make(ID)`
        env = source.single()
        env.unwrapped.render_mode = _RENDER_MODE
        return env

    return with_mode_set


def with_rendering(source: EnvSource) -> EnvSource:
    """For a batched simulator, which is built only once and so cannot be looked at first."""
    return source.with_arguments(render_mode=_RENDER_MODE) if source.takes("render_mode") else source


@contextlib.contextmanager
def filming(env: Any, name: str, path: Path) -> Iterator[Camera]:
    """The file appears at `path` only when the video is complete."""
    if isinstance(env, BatchedSimulator) and env.render_mode != _RENDER_MODE:
        raise InputError(
            f"env '{name}' draws no pictures: its render_mode is {env.render_mode}. For a video, let the "
            "callable take the argument render_mode, and pass it on to the simulator."
        )
    fps: Any = env.metadata.get("render_fps")
    fps = float(fps) if isinstance(fps, Real) and 0.01 < float(fps) < 1e6 else _DEFAULT_FPS
    with contextlib.ExitStack() as resources:
        with _write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = resources.enter_context(writing_atomically(path))
        video = resources.enter_context(contextlib.closing(_VideoWriter(file, path, fps)))
        yield Camera(env, name, video)
        video.finish()
        with _write_errors(path):
            resources.close()


class _VideoWriter:
    """Encodes frames one at a time. Each is scaled to the size of the first."""

    def __init__(self, file: BinaryIO, path: Path, fps: float) -> None:
        import av

        self._av: Any = av
        self._path, self._format = path, _FORMATS[path.suffix.lower()]
        self._fps = Fraction(fps).limit_denominator(1001)
        self._rate = min(self._fps, Fraction(self._format.max_fps))
        with _write_errors(path):
            self._container = self._av.open(file, "w", format=path.suffix[1:].lower())
            self._stream = self._container.add_stream(self._format.codec, self._rate, self._format.options)
        self._filters: Any = None
        self._size = (0, 0)
        self._offered = self._written = 0

    def is_due(self) -> bool:
        """Whether the environment's next frame belongs in the video. Call it once for each frame."""
        self._offered += 1
        return (self._offered - 1) * self._rate >= self._written * self._fps

    def add(self, picture: Array) -> None:
        """Adds a uint8 `picture` [height, width, 3]."""
        with _write_errors(self._path):
            frame = self._av.VideoFrame.from_ndarray(picture, "rgb24")
            if self._filters is None:
                self._build_filters(frame.width, frame.height)
            frame = frame.reformat(*self._size)
            frame.pts, frame.time_base = self._written, 1 / self._rate
            self._filters.push(frame)
            self._encode_filtered()
        self._written += 1

    def finish(self) -> None:
        with _write_errors(self._path):
            self._filters.push(None)
            self._encode_filtered()
            self._container.mux(self._stream.encode())
            self._container.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, self._av.FFmpegError):  # only an abandoned video can fail here
            self._container.close()

    def _build_filters(self, width: int, height: int) -> None:
        """Builds the filters that convert RGB frames to the codec's pixel format."""
        self._size, self._filters = (width, height), self._av.filter.Graph()
        add = self._filters.add
        source = self._filters.add_buffer(
            width=width, height=height, format="rgb24", time_base=1 / self._rate
        )
        if self._format.pixels == "pal8":  # a palette for each frame: one for all would wait for the last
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
            codec = self._stream.codec_context
            codec.color_range = codec.colorspace = codec.color_primaries = _BT709
        last.link_to(add("buffersink"))
        self._filters.configure()
        self._stream.width, self._stream.height, self._stream.pix_fmt = width, height, self._format.pixels

    def _encode_filtered(self) -> None:
        with contextlib.suppress(BlockingIOError, EOFError):  # there is no more for now
            while True:
                self._container.mux(self._stream.encode(self._filters.pull()))


@contextlib.contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except (OSError, ValueError, av.FFmpegError) as error:
        raise RunError(f"Cannot write the video to {path}: {error}.") from None
