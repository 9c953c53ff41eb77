import numpy as np
import pytest
from builders import through
from gymnasium import spaces

from distrl.envs.results import StepError

SPACE = spaces.Dict(
    arm=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3), eye=spaces.Box(0, 255, (1, 2), np.uint8)
)
GOOD = {"arm": [0.0, 0.0], "gear": 1, "eye": [[0, 255.0]]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arm": [0.0, np.nan]}, r"observation\['arm'\] holds NaN at index 1"),
        ({"arm": [0.0]}, r"observation\['arm'\] has the shape \(1,\)"),
        ({"gear": -1}, r"observation\['gear'\] holds -1"),
        ({"gear": None}, r"observation\['gear'\] is missing"),
        ({"eye": [[0.5, 1]]}, r"observation\['eye'\] holds 0.5, but its space is of whole numbers"),
        ({"eye": [[0, 256]]}, r"observation\['eye'\] holds 256"),
    ],
)
def test_a_wrong_part_is_named(changes, message):
    assert through([], SPACE, [GOOD])["obs/eye"].dtype == np.uint8
    with pytest.raises(StepError, match=message):
        through([], SPACE, [{key: value for key, value in (GOOD | changes).items() if value is not None}])
