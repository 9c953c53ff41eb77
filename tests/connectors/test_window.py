import numpy as np
import pytest

from distrl.connectors import Pipeline
from distrl.connectors.views import Views
from distrl.connectors.window import Window
from distrl.core.spaces import ActionLayout
from distrl.core.specs import Column
from distrl.core.views import View


@pytest.mark.parametrize("channels", [1, 3])
def test_a_stack_of_images_holds_the_last_frames_of_its_own_episode(channels):
    rng, columns = np.random.default_rng(0), {"obs": Column((2, 3, channels), "uint8", kind="image")}
    views = Views({"obs": View(shift="-2:0")}, columns, {}, ActionLayout((2,), (), ()), {})
    window, episodes = Window(views, Pipeline([], columns, 4), 4), [[] for _ in range(4)]
    for _ in range(200):
        slots = rng.permutation(4)[: rng.integers(1, 5)] if rng.random() < 0.5 else slice(2, 4)
        rows = np.arange(4)[slots]
        for _ in range(rng.integers(1, 3)):  # a second look at the same step replaces the first
            frames = rng.integers(256, size=(len(rows), 2, 3, channels), dtype=np.uint8)
            stacks = window.inputs({"obs": frames}, slots)["obs"]
        for row, frame, stack in zip(rows, frames, stacks, strict=True):
            episodes[row].append(frame)
            padded = [episodes[row][0]] * 2 + episodes[row]
            np.testing.assert_array_equal(stack, np.concatenate(padded[-3:], -1), strict=True)
        stacks[:] = 0  # they are the caller's
        window.advance(slots)
        window.clear(ended := rows[rng.random(len(rows)) < 0.2])
        for row in ended:
            episodes[row] = []
