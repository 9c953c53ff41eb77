import json
from pathlib import Path

import pytest
from gymnasium import spaces

import distrl
from distrl.datasets.table.reader import read_table
from distrl.envs.spaces import describe
from distrl.ope.validation import conform_to_spaces

OBS = {"berry": [3, 4], "place": [1, 2], "bag": {"full": 1, "age": 5}}
SPACE = spaces.Dict(
    place=spaces.MultiDiscrete([9, 9]),
    berry=spaces.MultiDiscrete([9, 9]),
    bag=spaces.Dict(full=spaces.Discrete(2), age=spaces.Discrete(9)),
)
ACTIONS = spaces.Dict(turn=spaces.Discrete(3), go=spaces.Discrete(3))


@pytest.fixture
def table():
    step = {"obs": OBS, "action": {"go": 2, "turn": 1}, "reward": 7, "action_prob": 0.5}
    Path("logs").write_text(json.dumps(step | {"episode_id": 0, "terminated": True, "truncated": False}))
    return read_table(Path("logs"), {}, False, lambda share: None)


def test_an_objects_values_go_by_their_keys_whatever_the_order_of_the_space(table):
    found = conform_to_spaces(table, describe(SPACE, ACTIONS))
    assert {name: one[0].tolist() for name, one in found.obs.items()} == {
        "obs/place": [1, 2],
        "obs/berry": [3, 4],
        "obs/bag/full": 1,
        "obs/bag/age": 5,
    }
    assert found.action.tolist() == [[1, 2]]


def test_an_object_is_not_guessed_to_be_a_list_of_the_same_size(table):
    with pytest.raises(distrl.InputError, match=r"obs at row 1 has 6 values under the keys.*6 in a list"):
        conform_to_spaces(table, describe(spaces.Box(0, 9, (6,)), ACTIONS))


def test_a_callable_gets_an_object_as_a_dict_and_may_answer_with_one(table):
    def policy(obs):
        return {"turn": obs["place"][0], "go": obs["place"][1]}

    assert distrl.ope("logs", policy, estimators="is").summary["is"]["v_target"] == pytest.approx(14)
