import sys
from dataclasses import replace
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence

from distrl.agent.policy import load_checkpoint
from distrl.core.errors import InputError, RunError
from distrl.core.script_code import PickledCode, using
from distrl.evaluation.episodes import evaluate

PENDULUM = load_checkpoint(Path(__file__).parents[1] / "fixtures/run-format-4-ppo", "latest")
STEPS = 20


class Fading(gym.Wrapper):
    """Its picture has odd sides, and tells the step. Both its rewards and its pictures use chance."""

    def __init__(self, fps=25, modes=("rgb_array",), picture=None):
        super().__init__(gym.make("Pendulum-v1"))
        self.metadata, self._picture = {"render_modes": modes, "render_fps": fps}, picture

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.random() + self.np_random.random(), *rest

    def render(self):
        np.random.random(), self.np_random.random()
        steps = self.env._elapsed_steps
        return (
            self._picture(steps) if self._picture else np.full((33, 47, 3), (10 * steps, 40, 200), np.uint8)
        )


def played(make, video=None, episodes=1):
    checkpoint = replace(PENDULUM, config=PENDULUM.config.model_copy(update={"env": "__main__:make"}))
    with using(PickledCode("__main__:make", make)):
        return evaluate(checkpoint, episodes, 0, True, STEPS, video=video and Path(video))


def decoded(path):
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames), container.duration / av.time_base


@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_a_video_has_every_picture_at_the_environments_pace_and_changes_no_return(suffix):
    assert played(Fading, f"new/clip.{suffix}", 2) == played(Fading, None, 2)
    frames, seconds = decoded(f"new/clip.{suffix}")
    colours = [(10 * step, 40, 200) for step in range(STEPS + 1)] * 2
    np.testing.assert_allclose(frames[:, 10, 10], colours, atol=8)
    assert seconds == pytest.approx(len(colours) / 25, abs=0.05)
    assert [path.name for path in Path("new").iterdir()] == [f"clip.{suffix}"]


def test_a_gif_that_would_be_too_fast_for_a_browser_leaves_pictures_out():
    played(lambda: Fading(fps=100), "clip.gif")
    with Image.open("clip.gif") as gif:
        shown = [
            (one.convert("RGB").getpixel((0, 0))[0], one.info["duration"])
            for one in ImageSequence.Iterator(gif)
        ]
    assert shown == [(10 * step, 20) for step in range(0, STEPS + 1, 2)]


def test_a_gymnasium_id_and_a_callable_without_arguments_show_what_gymnasium_draws():
    evaluate(PENDULUM, 1, 0, False, 1, video=Path("id.mp4"))
    played(lambda: gym.make("Pendulum-v1", max_episode_steps=1), "callable.mp4")
    env = gym.make("Pendulum-v1", render_mode="rgb_array")
    env.reset(seed=0)
    for path in ("id.mp4", "callable.mp4"):
        assert np.abs(decoded(path)[0][0] - env.render().astype(float)).mean() < 2 < env.render().std()


@pytest.mark.parametrize(
    ("make", "path", "message"),
    [
        (Fading, "clip.avi", r"should end in one of: \.mp4"),
        (Fading, "old.mp4/clip.mp4", "--video is .* cannot be written"),
        (lambda: Fading(modes=["ansi"]), "old.mp4", r"draws no pictures.*\['ansi'\]"),
        (lambda: Fading(picture=lambda step: None), "old.mp4", "gave NoneType"),
        (lambda: Fading(picture=lambda step: np.zeros((4, 4, 3))), "old.mp4", "gave float64"),
    ],
)
def test_a_video_that_cannot_be_made_is_refused_and_the_old_file_stays(make, path, message):
    Path("old.mp4").write_text("mine")
    with pytest.raises(InputError, match=message):
        played(make, path)
    assert [(one.name, one.read_text()) for one in Path().iterdir()] == [("old.mp4", "mine")]


def test_an_error_halfway_leaves_no_file():
    with pytest.raises(RunError, match="ZeroDivisionError"):
        played(lambda: Fading(picture=lambda step: np.full((8, 8, 3), 1 // (step < 5), np.uint8)), "clip.mp4")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("package", ["av", "pygame"])
def test_a_missing_package_names_its_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match="pip install av pygame-ce"):
        evaluate(PENDULUM, 1, 0, False, 1, video=Path("clip.mp4"))
