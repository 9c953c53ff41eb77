"""Several calls of `distrl.train` at once, as a tuner makes them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distrl
from distrl.checkpoint.directory import RunDirectory

KEYS = {"env": "Pendulum-v1", "deterministic": True, "steps": 6400, "network": {"hidden": [8]}}


@pytest.mark.slow
def test_runs_in_threads_stop_at_their_callbacks_row_with_the_weights_of_a_run_alone():
    def train(name, end):
        caller = threading.current_thread()

        def callback(row):
            assert threading.current_thread() is caller
            return end() if row["updates"] == 2 else None

        return distrl.train(run_dir=name, ppo={"batch_size": 128}, callback=callback, **KEYS)

    before = random.getstate()
    with ThreadPoolExecutor(2) as pool:
        stopped, failed = (
            pool.submit(train, "stopped", lambda: True),
            pool.submit(train, "failed", lambda: 1 / 0),
        )
    assert stopped.result().summary["status"] == "stopped" and random.getstate() == before
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert RunDirectory("failed").summary()["status"] == "failed"
    alone = RunDirectory(train("alone", lambda: True).dir).latest()
    for name in ("stopped", "failed"):
        assert RunDirectory(name).latest().progress.updates == 2
        np.testing.assert_equal(RunDirectory(name).latest().policy, alone.policy)
