import numpy as np

from distrl.envs.info import MAX_INFO_NAMES, InfoSums


def test_only_finite_numbers_are_tallied():
    tally = InfoSums()
    tally.add_single({"won": True, "arm": {"load": np.float32(2)}, "text": "3", "image": np.ones(3)})
    tally.add_single({"won": False, "arm": {"load": np.nan}})
    assert tally.drain() == {"won": (1.0, 2.0), "arm.load": (2.0, 1.0)}
    assert tally.drain() == {}


def test_names_stay_within_the_limit_over_time():
    tally, names = InfoSums(), set()
    for index in range(200):
        tally.add_single({f"name{index}": 1})
        names |= tally.drain().keys()
    assert len(names) == MAX_INFO_NAMES
    assert tally.overflowed
