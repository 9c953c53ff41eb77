import json
import math
from pathlib import Path

import pytest
from PIL import Image

from distrl import InputError
from distrl.capacity import rate
from distrl.capacity.config import channel_config
from distrl.capacity.plot import require_plottable
from distrl.cli.main import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "channels" / "erasure.yaml"


def entropy(p):
    return -p * math.log2(p) - (1 - p) * math.log2(1 - p)


@pytest.mark.slow
def test_the_example_file_reaches_its_closed_form_and_is_plotted(commands):
    """Sabag, Permuter and Kashyap (2016): max over p up to 1/2 of H(p) / (p + 1 / (1 - erasure))."""
    capacity = max(entropy(p / 10_000) / (p / 10_000 + 2) for p in range(1, 5001))
    result = json.loads(
        commands.run("capacity", EXAMPLE, "steps=60_000", "--json", "--plot", "policy.png").out
    )
    assert 0.995 * capacity < result["rate_bits"] < capacity + 4 * result["std_error"]
    assert 0 < result["std_error"] < 2e-4
    assert len(Image.open("policy.png").getcolors(100_000)) > 20


@pytest.mark.slow
def test_a_built_in_channel_takes_an_alphabet_and_prints_its_rate(monkeypatch, capfd):
    """Two letters could carry at most 0.576 bits."""
    monkeypatch.setattr(rate, "_MAX_CHAINS", 256)  # two digits are enough here
    app(["capacity", "ising", "alphabet=3", "steps=20_000", "--plot", "policy.svg"], standalone_mode=False)
    shown = capfd.readouterr().out
    assert 0.7 < float(shown.split()[1]) < 0.9625
    assert "Policy in state 2" in Path("policy.svg").read_text()


def test_a_wrong_file_is_named_before_anything_starts(commands):
    Path("mine.yaml").write_text("law: [[[0.5, 0.6]]]\nnext_state: [[[0, 0]]]\n")
    shown = commands.run("capacity", "mine.yaml", "--json", status=2)
    assert shown.err.startswith("error: mine.yaml: law[0][0] sums to 1.1")
    assert (shown.out, Path("runs").exists()) == ("", False)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("trapdor", [], "Did you mean 'trapdoor'"),
        ("ising", ["alphabet=1"], "from 2 to 32"),
        ("ising", ["3"], "is not key=value"),
        ("ising", ["env=Pendulum-v1"], "follows from the channel"),
        (str(EXAMPLE), ["alphabet=3"], "has tables of its own"),
        ("ising", ["alpabet=3"], "Did you mean 'alphabet'"),
        ("ising", ["algorithm=sac"], "trains with ddpg or td3"),
        (".", [], "Cannot read"),
    ],
)
def test_wrong_arguments_are_refused(name, overrides, message):
    with pytest.raises(InputError, match=message):
        channel_config(name, overrides)


@pytest.mark.parametrize("name", ["policy.txt", "nowhere/policy.png"])
def test_a_plot_that_cannot_be_written_is_refused(name):
    with pytest.raises(InputError, match="--plot"):
        require_plottable(Path(name))


def test_a_trial_run_is_not_resumed_by_the_full_one():
    trial, full, moved = (
        channel_config("trapdoor", keys).keys["run_dir"] for keys in (["steps=1000"], [], ["actors=2"])
    )
    assert trial != full == moved


def test_notes_in_a_file_change_nothing_and_states_out_of_reach_are_named(caplog):
    tables = "law: [[[1]], [[1]]]\nnext_state: [[[0]], [[1]]]\n"
    configs = []
    for notes in ("", "name: mine\nsource: 2026-01-01\n"):
        Path("mine.yaml").write_text(tables + notes)
        configs.append(channel_config("mine.yaml", []).keys)
    assert configs[0] == configs[1]
    assert "no input leads to the states [1]" in caplog.text
