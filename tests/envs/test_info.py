import numpy as np

from distrl.envs.info import MAX_INFO_NAMES, InfoSums


def test_only_finite_numbers_are_tallied():
    sums = InfoSums()
    sums.add_single({"won": True, "arm": {"load": np.float32(2)}, "text": "3", "image": np.ones(3)})
    sums.add_single({"won": False, "arm": {"load": np.nan}})
    assert sums.drain() == {"won": (1.0, 2.0), "arm.load": (2.0, 1.0)}
    assert sums.drain() == {}


def test_names_stay_within_the_limit_over_time():
    sums, names = InfoSums(), set()
    for index in range(200):
        sums.add_single({f"name{index}": 1})
        names |= sums.drain().keys()
    assert len(names) == MAX_INFO_NAMES
    assert sums.overflowed
