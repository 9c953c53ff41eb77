import numpy as np
import pytest
from pydantic import ValidationError

import distrl
from distrl.checkpoint import call_history
from distrl.checkpoint.call_history import NO_CALLS, CallHistory, StoredCall


def history_of(values):
    return NO_CALLS.plus([StoredCall.of("add", [one], {}) for one in values])


def values_of(history):
    return [call.args[0] for call in history.replay()]


@pytest.mark.parametrize("seed", range(5))
def test_any_stretch_of_a_history_replays_as_that_of_a_plain_list(seed):
    rng = np.random.default_rng(seed)
    values = [[1, 1.0, True][index] for index in rng.integers(3, size=30)]
    history = CallHistory.model_validate_json(history_of(values).to_json())
    for start, stop in np.sort(rng.integers(32, size=(20, 2))).tolist():
        assert repr(values_of(history.between(start, stop))) == repr(values[start:stop])


def test_arguments_keep_their_types():
    given = (1, 2), {3: np.float32(0.5)}, np.arange(3, dtype=np.uint8), float("inf"), b"\xff", 2**70
    stored = NO_CALLS.plus([StoredCall.of("set", given, {"method": given})]).to_json()
    (call,) = CallHistory.model_validate_json(stored).replay()
    assert repr(call.args) == repr(call.kwargs["method"]) == repr(given)


def test_a_repeated_call_takes_no_room_and_other_calls_have_a_limit(monkeypatch):
    monkeypatch.setattr(call_history, "MAX_HISTORY_BYTES", 200)
    assert history_of([2] * 500).count == 500
    with pytest.raises(distrl.InputError, match="Call less often"):
        history_of(range(10))


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("set", object(), "cannot hold a value of the type object"),
        ("set", "\ud800", "not valid Unicode"),
        ("set", {"__int__": "x"}, "cannot be read"),
        ("__class__", 1, "Only a public method"),
        (print, 1, "Only a public method"),
    ],
)
def test_what_is_not_plain_data_or_a_public_method_is_refused(method, argument, message):
    with pytest.raises(distrl.InputError, match=message):
        StoredCall.of(method, [argument], {})


def test_a_stored_history_cannot_ask_for_endless_calls():
    with pytest.raises(ValidationError, match="more than"):
        CallHistory.model_validate([{"method": "a", "args": [], "keywords": {}, "times": 10**6}] * 2)
