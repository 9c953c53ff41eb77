"""Whatever loads a policy names a checkpoint that lacks its arrays."""

from dataclasses import replace
from pathlib import Path

import pytest
from builders import resolve

import distrl
from distrl.agent.resolution import Request
from distrl.capacity.config import channel_config
from distrl.capacity.rate import measure_rate
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint
from distrl.checkpoint.progress import Progress
from distrl.evaluation.episodes import evaluate, evaluate_game

FIXTURES = Path(__file__).parents[1] / "fixtures"
DAMAGED = "file is damaged or is not a distrl checkpoint .it lacks"


def hollow(config, spaces):
    return Checkpoint(config, spaces, Progress(), {}, {}, {}, Path("file"))


def test_off_policy_evaluation_names_a_checkpoint_that_lacks_an_array():
    whole = Checkpoint.read(max((FIXTURES / "run-format-4-masks/checkpoints").iterdir()))
    evaluate(whole, 2, 0, True, 5, record=Path("played"))
    replace(whole, policy={f"other.{name}": one for name, one in whole.policy.items()}).write(Path("file"))
    with pytest.raises(DamagedCheckpoint, match=DAMAGED):
        distrl.ope("played", "file")


def test_a_match_names_a_checkpoint_that_lacks_an_array():
    with pytest.raises(DamagedCheckpoint, match=DAMAGED):
        evaluate_game(hollow(*resolve("env=distrl/TicTacToe-v0")), "random", 2, 0)


def test_measuring_a_rate_names_a_checkpoint_that_lacks_an_array():
    request = Request(channel_config("trapdoor", []))
    with pytest.raises(DamagedCheckpoint, match=DAMAGED):
        measure_rate(hollow(request.new_run, request.spaces))
