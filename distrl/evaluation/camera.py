"""Films an environment without changing what happens in it."""

import contextlib
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.core.errors import InputError, blame_environment
from distrl.core.specs import Array
from distrl.envs.draws import draws_undone
from distrl.envs.source import EnvSource
from distrl.evaluation.video import VIDEO_PACKAGES, Video, writing_video

_PICTURES = "rgb_array"
_DEFAULT_FPS = 30.0
_MOST_SIDE = 8192  # pixels


class NoPicture(InputError):
    """The environment cannot be drawn here."""


class Camera:
    def __init__(self, env: Any, name: str, video: Video) -> None:
        self._env, self._name, self._video = env, name, video

    def shoot(self) -> None:
        """After each reset and each step."""
        if self._video.is_due():
            with draws_undone(self._env):  # or a render() that uses chance would change the episode
                self._video.add(self._checked(self._render()))

    def _render(self) -> Any:
        try:
            return self._env.render()
        except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            fix = f"Run `pip install {VIDEO_PACKAGES}`." if "pygame" in str(error) else "Install it."
            raise NoPicture(f"env '{self._name}' needs a package to draw: {error}. {fix}") from None
        except Exception as error:
            if not hasattr(self._env.unwrapped, "mujoco_renderer"):
                raise
            raise NoPicture(
                f"MuJoCo cannot draw here ({error}). With no display, set MUJOCO_GL=egl on a GPU, or else "
                "install OSMesa (libosmesa6 on Debian) and set MUJOCO_GL=osmesa."
            ) from None

    def _checked(self, picture: Any) -> Array:
        shape, dtype = getattr(picture, "shape", ()), getattr(picture, "dtype", None)
        if (
            dtype != np.uint8
            or shape[2:] not in ((3,), (4,))
            or not 0 < min(shape) <= max(shape) <= _MOST_SIDE
        ):
            found = f"{dtype} of shape {list(shape)}" if shape else type(picture).__name__
            raise NoPicture(
                f"env '{self._name}': render() gave {found}, but a video needs uint8 of shape "
                f"[height, width, 3], at most {_MOST_SIDE} pixels a side."
            )
        return np.ascontiguousarray(picture[:, :, :3])


def drawing(source: EnvSource) -> Callable[[], Any]:
    """What stands for `source.single`, for the render mode `rgb_array`."""
    with blame_environment(source.name), contextlib.closing(source.single()) as env:
        mode, modes = getattr(env, "render_mode", None), getattr(env, "metadata", {}).get("render_modes")
    if mode == _PICTURES:
        return source.single
    if _PICTURES not in (modes or ()):
        raise InputError(
            f"env '{source.name}' draws no pictures: its metadata['render_modes'] is {modes or []}. For a "
            f"video it needs '{_PICTURES}' there, and a render() that returns the picture."
        )
    if source.takes("render_mode"):
        return source.given(render_mode=_PICTURES).single

    def switched() -> Any:  # for a callable such as `lambda: gymnasium.make(ID)`
        env = source.single()
        env.unwrapped.render_mode = _PICTURES
        return env

    return switched


@contextlib.contextmanager
def filming(env: Any, name: str, path: Path) -> Iterator[Camera]:
    fps: Any = env.metadata.get("render_fps")
    is_usable = isinstance(fps, Real) and 0.01 < float(fps) < 1e6
    with writing_video(path, float(fps) if is_usable else _DEFAULT_FPS) as video:
        yield Camera(env, name, video)
