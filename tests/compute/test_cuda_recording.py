"""What a CUDA graph would replay, checked where there is no GPU."""

import pytest
import torch
from builders import model_and_collector

from distrl.compute import step
from distrl.compute.cuda.recording import DeviceRecorder, as_module
from distrl.compute.program import Recorder, Unrecordable


class ModuleStep(step.EagerStep):
    """`CudaStep` without the graph: the first call is recorded, and later ones run the module."""

    calls = 0
    module = None

    def __call__(self, *inputs):
        given = (*self._state, *inputs)
        if self.module:
            ModuleStep.calls += 1
            return self.module(*given, *self.found)
        recorder = Recorder()
        result = recorder.run(self._function, given)
        self.module = as_module(recorder.program(result))
        self.found = [one.detach() for one in recorder.inputs[len(given) :]]
        return result


PPO = "envs_per_actor=2", "ppo.rollout_length=16", "ppo.minibatch_size=16", "ppo.epochs=2"
SAC = "env=Pendulum-v1", "algorithm=sac", "envs_per_actor=2", "ddpg={warmup_steps: 8, batch_size: 8}"


@pytest.mark.parametrize(
    "keys", [("env=CartPole-v1", "network.memory=8", *PPO), (*SAC, "network.hidden=[8]")]
)
def test_the_recorded_module_trains_exactly_as_eager_torch(keys, monkeypatch):
    monkeypatch.setitem(step._BY_DEVICE, "cpu", ModuleStep)
    monkeypatch.setattr(ModuleStep, "calls", 0)
    (eager, rollout), (replayed, _) = (model_and_collector(*keys, mode=mode) for mode in ("eager", "traced"))
    for batch in [rollout.collect() for _ in range(2)]:
        eager.update(batch), replayed.update(batch)
    assert ModuleStep.calls > 2
    assert (eager.parameters.weights.flat == replayed.parameters.weights.flat).all()


def test_work_on_the_host_is_found_before_any_capture():
    def recording(function):
        recorder, given = DeviceRecorder(), [torch.zeros(3, device="meta")]
        return recorder.recording(recorder.run(function, given), given)

    scale = torch.ones(3, device="meta")
    assert len(recording(lambda x: torch.where(x > 0, x * 2, 0.0) * scale).found) == 1
    with pytest.raises(Unrecordable, match="on the host"):
        recording(lambda x: x + torch.arange(3).to(x.device))
