import json
import subprocess
from pathlib import Path

import pytest
from programs import program

from distrl.telemetry.bottleneck import find_bottleneck

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


def minute(wait=48, update=None, report=0, env=0, policy=0, transit=0, connected=4, **gauges):
    """The counters' gains in 60 seconds, and the gauges."""
    update = 60 - wait - report if update is None else update
    counters = {
        "phase_seconds/wait": wait,
        "phase_seconds/update": update,
        "phase_seconds/report": report,
        "fleet_phase_seconds/env": env,
        "fleet_phase_seconds/policy": policy,
        "fleet_phase_seconds/wait": 60 * connected - env - policy,
        "transit_seconds": transit,
    }
    return counters, {"actors_connected": connected, "actors_overdue": 0, "run_finished": 0} | gauges


CASES = {
    "slow environment": ("actors", minute(env=200, policy=20, transit=4, max_lag=1)),
    "heavy update": ("learner", minute(wait=1, env=10, policy=10, max_lag=1)),
    "slow link": ("network", minute(env=10, policy=10, transit=200, max_lag=1)),
    "slow link and a busy learner": ("learner", minute(wait=3, env=10, transit=200)),
    "waits just under a quarter": ("learner", minute(wait=14, env=200)),
    "waits just over a quarter": ("actors", minute(wait=16, env=200)),
    "just under a third on the wire": ("actors", minute(env=136, transit=64)),
    "just over a third on the wire": ("network", minute(env=132, transit=68)),
    "actors idle only during updates": ("actors", minute(wait=20, env=78, max_lag=0)),
    "work for 2 of 16 actors": ("batch", minute(env=96, connected=16, max_lag=0)),
    "just under two thirds in use": ("batch", minute(env=125, max_lag=1)),
    "just over two thirds in use": ("actors", minute(env=131, max_lag=1)),
    "idle actors off-policy": ("actors", minute(env=96, connected=16)),
    "14 of 16 actors hang": ("actors", minute(env=96, connected=16, actors_overdue=14, max_lag=0)),
    "all actors hang": ("actors", minute(wait=60, actors_overdue=4, max_lag=1)),
    "nobody": ("no_actors", minute(wait=60, connected=0)),
    "frozen loop": ("stuck", minute(wait=0, update=0)),
    "lingering": ("finished", minute(wait=0, update=0, connected=0, run_finished=1)),
}


def diagnose(counters, gauges):
    """After a past that points to other verdicts, and must not count."""
    past = dict.fromkeys(counters, 5000.0) | {"phase_seconds/update": 90_000.0}
    return find_bottleneck(past | gauges, {name: past[name] + counters[name] for name in counters} | gauges)


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_follows_from_what_happened_between_two_readings(case):
    expected, reading = CASES[case]
    assert diagnose(*reading).name == expected


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        (
            minute(env=180, policy=20),
            ("waits for 80% of its time", "environment takes 90%", "Raise `actors`"),
        ),
        (minute(env=50, transit=150), ("75% of a fragment's time is on the wire", "compression=")),
        (minute(env=200, actors_wanted=8, actors_overdue=1), ("Only 3 of the 8",)),
        (minute(env=190, max_lag=0), ("ppo.max_lag=1",)),
        (minute(env=96, connected=16, max_lag=0), ("2.0 of 16 actors", "actors=16")),
        (minute(wait=3), ("waits for 5% of its time", "more cores")),
        (minute(wait=3, report=45), ("Saving and logs take 75%", "checkpoint_seconds")),
        (minute(wait=3, learner_ranks=2), ("slowest rank",)),
        (minute(connected=0, learner_ranks=2), ("This rank has no actors",)),
        (minute(wait=60, actors_overdue=4), ("deliver nothing", "4 of them overdue")),
    ],
)
def test_a_verdict_gives_its_figures_and_advice_that_fits_them(reading, words):
    text = " ".join(diagnose(*reading))
    assert [word for word in words if word not in text] == [], text


def test_the_dashboard_says_the_same_as_distrl_status_of_the_same_readings(tmp_path):
    panels = json.loads((MONITORING / "grafana/dashboards/distrl.json").read_text())["panels"]
    panel, timeline = (one for one in panels if one["title"].startswith("Bottleneck"))
    shown = panel["fieldConfig"]["defaults"]["mappings"]
    assert shown == timeline["fieldConfig"]["defaults"]["mappings"]
    code_of = {one["text"].partition(":")[0]: int(code) for code, one in shown[0]["options"].items()}
    words = {"stuck": "Learner stuck or gone", "no_actors": "No actors connected"}
    series, expected = [], []
    for case, (name, (counters, gauges)) in CASES.items():
        for key, gain in counters.items():
            metric, _, phase = key.partition("/")
            labels = f'namespace="{case}"' + (f', phase="{phase}"' if phase else "")
            series.append({"series": f"distrl_{metric}_total{{{labels}}}", "values": f"5000+{gain}x10"})
        for metric, value in gauges.items():
            series.append({"series": f'distrl_{metric}{{namespace="{case}"}}', "values": f"{value}x10"})
        code = code_of[words.get(name, name.title())]
        expected.append({"labels": f'distrl:bottleneck{{namespace="{case}"}}', "value": code})
    check = {"expr": "distrl:bottleneck", "eval_time": "10m", "exp_samples": expected}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
    done = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
