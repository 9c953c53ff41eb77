"""All of the GPU's step but the capture itself, run where there is no GPU. tests/gpu has the rest."""

import pytest
import torch
from builders import model_and_collector, resolve
from dataless import Traffic
from every_algorithm import CASES

from distrl.actor.tensor_rollout import TensorRollout
from distrl.compute import step
from distrl.compute.cuda import step as cuda_step
from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import Hardware
from distrl.envs.batched import BatchedSimulator
from distrl.learner.state import TrainState
from distrl.telemetry.stopwatch import Stopwatch
from examples.tensor_cartpole import TensorCartPole


@pytest.fixture
def launches(monkeypatch):
    """Every device gets the GPU's step, with plain calls in place of a graph. Lists each launch's calls."""
    noted = []

    class Uncaptured:
        seconds = 4.0

        def __init__(self, function, inputs, calls):
            self._function, self._calls = function, calls
            self.first_result = self(*inputs)

        def __call__(self, *inputs):
            noted.append(self._calls)
            rows = ([one[row] for one in inputs] for row in range(self._calls))
            return torch.stack([self._function(*row).clone() for row in rows])

    monkeypatch.setattr(cuda_step, "CudaGraph", Uncaptured)
    monkeypatch.setattr(step, "_BY_DEVICE", dict.fromkeys(("cpu", "meta"), cuda_step.CudaStep))
    return noted


@pytest.mark.parametrize("case", ["ppo with memory", "sac"])
def test_the_recorded_module_trains_exactly_as_eager_torch(case, launches):
    (eager, rollout), (replayed, _) = (model_and_collector(*CASES[case], mode=m) for m in ("eager", "traced"))
    for batch in [rollout.collect() for _ in range(2)]:
        eager.update(batch), replayed.update(batch)
    assert sum(launches) > 2
    assert (eager.parameters.weights.flat == replayed.parameters.weights.flat).all()


@pytest.mark.parametrize("case", CASES)
def test_a_graph_can_hold_the_step_of_every_algorithm(case, launches, caplog):
    state, rollout = model_and_collector(*CASES[case], mode="eager")
    batches = [rollout.collect() for _ in range(2)]
    builder = InputBuilder(state.parts.views, state.parts.connectors)
    with Traffic():
        learning = state.parts.algorithm.learning(0, builder, Hardware("meta", "traced"))
        for batch in batches:
            learning.update(batch, 0.0)
    assert "eagerly" not in caplog.text
    assert launches


def test_a_graph_can_hold_each_part_of_a_step_on_a_simulator(launches, caplog):
    config, spaces = resolve(
        "env=examples.tensor_cartpole:TensorCartPole", "envs_per_actor=2", "views.obs=-1:0"
    )
    with Traffic():
        simulator, device = BatchedSimulator(TensorCartPole(2, "meta")), torch.device("meta")
        rollout = TensorRollout(
            config, spaces, 0, Stopwatch("policy", "env"), 0.0, simulator, device, "traced"
        )
        rollout.load(TrainState(config, spaces, Hardware("meta", "eager"), None).parameters)
        for row in range(5):
            launches.clear()
            rollout._act(rollout._envs, row), rollout._observe(rollout._envs, row)
    assert launches == [1, 1, 1]
    assert not caplog.text


def test_an_assignment_through_a_mask_stays_out_of_a_graph(launches, caplog):
    def assign(values, first):
        values[values > 0] = first
        return values

    running = step.CompiledStep(assign, [torch.ones(3), torch.zeros(1)], "traced")
    running(), running()
    assert "assigns through a mask" in caplog.text and not launches


def test_many_calls_share_a_launch_and_keep_their_order(launches):
    running = step.CompiledStep(lambda total, x: total.mul_(0.5).add_(x), [torch.zeros(())], "traced")
    expected = [0.0]
    for x in range(35):
        expected.append(expected[-1] / 2 + x)
    torch.testing.assert_close(running.each(torch.arange(35.0)), torch.tensor(expected[1:]))
    assert launches == [16, 16, 1, 1]  # after the call that was recorded


def test_work_on_the_host_is_found_before_any_capture(launches, caplog):
    total = torch.zeros(3, device="meta")
    mixed = step.CompiledStep(lambda total: total.add_(torch.arange(3).to("meta")), [total], "auto")
    mixed(), mixed()
    assert (mixed.form, launches) == ("eager", [])
    assert "uses a tensor on the host" in caplog.text


def test_auto_fuses_once_the_device_has_been_busy_with_the_step_for_long(launches, monkeypatch):
    monkeypatch.setattr(cuda_step, "fused", lambda module: module)
    counter = step.CompiledStep(lambda count: count.add_(1), [torch.zeros(())], "auto")
    forms = [(counter().item(), counter.form) for _ in range(8)]
    assert forms == list(enumerate(["eager", *["cuda-graph"] * 5, *["fused-cuda-graph"] * 2], 1))


def test_many_calls_share_a_launch_after_fusing_too(launches, monkeypatch):
    monkeypatch.setattr(cuda_step, "fused", lambda module: torch.compile(module, backend="eager"))
    summing = step.CompiledStep(lambda total, x: total.add_(x), [torch.zeros(())], "native")
    assert summing.each(torch.ones(34)).tolist() == list(range(1, 35))
    assert (summing.form, launches) == ("fused-cuda-graph", [16, 16, 1])


def test_a_step_that_cannot_be_fused_is_still_made_once(launches, monkeypatch, caplog):
    def refuse(module, examples):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr(cuda_step, "fused", lambda module: torch.compile(module, backend=refuse))
    counter = step.CompiledStep(lambda count: count.add_(1), [torch.zeros(())], "native")
    assert [counter().item() for _ in range(3)] == [1, 2, 3]
    assert counter.form == "cuda-graph"
    assert "stays unfused" in caplog.text
