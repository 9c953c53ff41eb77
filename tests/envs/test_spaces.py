import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from builders import model_and_collector

from distrl.core.errors import InputError
from distrl.envs.spaces import describe_actions
from distrl.export.writing import export


@pytest.mark.slow
def test_a_box_of_whole_numbers_is_trained_on_recorded_and_exported(tmp_path):
    model, rollout = model_and_collector("env=untidy_envs:Dials", "record=true", "ppo.epochs=1", mode="eager")
    model.update(rollout.collect())
    recorded = rollout.recorder.chunks()[0]["action"]
    assert (recorded.min(0).tolist(), recorded.max(0).tolist()) == ([-1, 2], [1, 5])
    export(model.policy_snapshot(), tmp_path / "policy.onnx")
    seen = {"obs/x": np.float32([[5]]), "obs/t": np.int64([0])}
    ((first, second),) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], seen)[0]
    assert first in range(-1, 2) and second in range(2, 6)


@pytest.mark.parametrize("high", [10**6, np.inf])
def test_a_box_of_too_many_whole_numbers_is_refused_with_the_remedy(high):
    with pytest.raises(InputError, match="take floats and round them"):
        describe_actions(gym.spaces.Box(0, high, (1,), np.int64))
