import copy

import numpy as np
import pytest

from distrl import InputError
from distrl.envs.channels.tables import read_channel

TRAPDOOR = {
    "law": [[[1, 0], [0.5, 0.5]], [[0.5, 0.5], [0, 1]]],
    "next_state": [[[0, 0], [1, 0]], [[1, 0], [1, 1]]],
}


def changed(key, index, value):
    tables = copy.deepcopy(TRAPDOOR) | {"allowed": [[True, True], [True, True]]}
    *path, last = (key, *index)
    inner = tables
    for position in path:
        inner = inner[position]
    inner[last] = value
    return tables


def test_the_built_in_trapdoor_is_the_one_written_out():
    np.testing.assert_array_equal(read_channel("trapdoor").flow, read_channel(TRAPDOOR).flow)


def test_ising_repeats_the_input_or_the_one_before():
    ising = read_channel("ising", 3)
    np.testing.assert_array_equal(ising.law[2, 0], [0.5, 0, 0.5])
    np.testing.assert_array_equal(ising.law[1, 1], [0, 1, 0])
    np.testing.assert_array_equal(ising.next_state[2, 1], 1)


@pytest.mark.parametrize(
    "tables",
    [
        changed("law", (0, 1), ["1/2", " 0.5"]),
        changed("next_state", (0, 0), [0.0, None]),
        changed("allowed", (0,), [1, "1"]),
        changed("law", (0, 0), [1.0000000000000002, -2e-16]),
        TRAPDOOR | {"version": 1, "allowed": None, "name": "mine"},
        TRAPDOOR | {"version": None},
    ],
)
def test_other_spellings_read_the_same(tables):
    np.testing.assert_array_equal(read_channel(tables).flow, read_channel(TRAPDOOR).flow)


@pytest.mark.parametrize("table", ["law", "next_state"])
@pytest.mark.parametrize("row", [[0, 0], [None, None], None])
def test_a_forbidden_input_needs_no_entries(table, row):
    channel = read_channel(changed(table, (0, 0), row) | {"allowed": [[0, 1], [1, 1]]})
    np.testing.assert_array_equal(channel.flow[1:], read_channel(TRAPDOOR).flow[1:])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (changed("law", (1, 0), [0.5, 0.4]), "law[1][0] sums to 0.9, not 1"),
        (changed("law", (1, 0), [0, 0]), "law[1][0] sums to 0,"),
        (changed("law", (1, 0), [1.5, -0.5]), "law[1][0][0] is 1.5"),
        (changed("law", (1, 0, 1), "half"), "law[1][0][1] is 'half'"),
        (changed("law", (1, 0, 1), float("nan")), "law[1][0][1] is nan"),
        (changed("law", (1, 1), [1]), "law[1][1] should list 2 entries, one for each output, but has 1"),
        (changed("law", (), [[0.5, 0.5]]), "law[0][0] should be a list"),
        (changed("law", (), [[[1]]] * 33), "33 states; the limit is 32"),
        (changed("next_state", (0, 1, 1), 2), "next_state[0][1][1] is 2, but should be a state from 0 to 1"),
        (changed("next_state", (0, 0, 1), -1), "next_state[0][0][1] is -1"),
        (changed("next_state", (0, 0, 0), 0.5), "next_state[0][0][0] is 0.5"),
        (changed("next_state", (0, 0, 0), None), "next_state[0][0][0] is None"),
        (changed("next_state", (), None), "`next_state` is missing"),
        (changed("allowed", (1,), [False, False]), "allowed[1] forbids every input"),
        (changed("allowed", (1, 0), 2), "allowed[1][0] is 2"),
        (changed("alowed", (), []), "Did you mean 'allowed'?"),
        (changed("version", (), 2), "Upgrade distrl"),
        ([1, 2], "should hold the tables"),
    ],
)
def test_a_wrong_table_is_refused_with_its_index(tables, message):
    with pytest.raises(InputError, match=r"^mine\.yaml: ") as refusal:
        read_channel(tables, origin="mine.yaml")
    assert message in str(refusal.value)
