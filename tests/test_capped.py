"""The cap that the fuzz tests rely on catches each way in which a reader can break."""

import os
import time

import pytest
from capped import run_capped


def behave(case):
    if case == "allocates":
        return len(bytearray(200 << 20))
    while case == "spins":
        pass
    if case == "waits":
        time.sleep(600)
    if case == "crashes":
        os.abort()
    return len(case)


@pytest.mark.slow
def test_results_come_back_in_order():
    assert run_capped(behave, ["a", "allocates"]) == [1, 200 << 20]


@pytest.mark.parametrize(
    ("case", "sign"),
    [("allocates", "MemoryError"), ("spins", "in behave"), ("waits", "Timeout"), ("crashes", "Aborted")],
)
def test_a_case_that_breaks_is_named(case, sign):
    with pytest.raises(pytest.fail.Exception, match=rf"(?s)at case '{case}'.*{sign}"):
        run_capped(behave, ["a", case, "b"], megabytes=100, cpu_seconds=0.2)
