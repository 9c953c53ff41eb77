"""Teams, the central critic and self-play. They need mpe2, PettingZoo and OpenSpiel."""

import importlib
from functools import partial
from pathlib import Path

from benchmarks.scores import judges
from benchmarks.scores.studies import Case

_ONE_CORE = "actors=1 learner_threads=1 compile=native"
_FIRST_SEED = 10  # seeds 0 and 1 chose the settings


def _case(label: str, arguments: str, **more: object) -> Case:
    return Case(label, f"{arguments} {_ONE_CORE}", episodes=500, first_seed=_FIRST_SEED, **more)


def _mpe(name: str, more: str = "") -> str:
    return f"env=mpe2.{name}:parallel_env {more}".strip()


def _with_each_side_random(name: str, run_dir: Path) -> judges.Figures:
    return judges.with_each_side_random(importlib.import_module(f"mpe2.{name}").parallel_env, run_dir)


_SPEAKER, _ADVERSARY, _SPREAD = "simple_speaker_listener_v4", "simple_adversary_v3", "simple_spread_v4"

STUDIES = {
    "teams": [
        _case("`simple_speaker_listener`", _mpe(_SPEAKER), judge=partial(_with_each_side_random, _SPEAKER)),
        # Only the listener's steps count here, so it gets as many as above.
        _case(
            "The listener, trained with a random speaker",
            _mpe(_SPEAKER, "policies.speaker.script=random steps=500000"),
            judge=judges.returns_by_policy,
        ),
        _case("`simple_adversary`", _mpe(_ADVERSARY), judge=partial(_with_each_side_random, _ADVERSARY)),
    ],
    "central-critic": [
        _case(f"`central_critic={value}`", _mpe(_SPREAD, f"central_critic={value}"), seeds=6)
        for value in ("true", "false")
    ],
    "self-play": [
        _case(
            "Tic-tac-toe against perfect play, in % of games",
            "env=pettingzoo.classic.tictactoe_v3:env",
            judge=partial(judges.against, judges.perfect_tictactoe),
        ),
        _case(
            "Connect Four against random play, in % of games",
            "env=pettingzoo.classic.connect_four_v3:env",
            judge=partial(judges.against, "random"),
        ),
        _case(
            "Kuhn poker",
            "env=openspiel:kuhn_poker",
            judge=partial(judges.exploitability, "kuhn_poker"),
            published="Uniform play 0.458",
        ),
        _case(
            "Leduc poker",
            "env=openspiel:leduc_poker",
            judge=partial(judges.exploitability, "leduc_poker"),
            published="Uniform play 2.374",
        ),
    ],
}
