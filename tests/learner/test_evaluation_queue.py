import pytest

from distrl.core.errors import ProtocolError
from distrl.learner.evaluation_queue import EvaluationQueue


def test_an_awaited_evaluation_goes_to_another_actor_if_its_own_leaves_or_is_frozen():
    queue = EvaluationQueue()
    awaited, periodic = queue.submit("final", is_awaited=True), queue.submit("periodic", is_awaited=False)
    assert queue.assign([0], now=0) == [(0, 0, "final"), (0, 1, "periodic")]
    queue.leave(0)
    assert periodic.cancelled()
    assert queue.assign([1, 2], now=1) == [(1, 0, "final")]
    assert queue.assign([1, 2], now=2) == []
    assert queue.assign([1, 2], now=20) == [(2, 0, "final")]
    assert queue.assign([1, 2], now=1000) == []
    queue.answer(2, 0, "first")
    queue.answer(1, 0, "late")
    assert awaited.result(0) == "first"
    with pytest.raises(ProtocolError, match="not asked for"):
        queue.answer(1, 0, "again")
