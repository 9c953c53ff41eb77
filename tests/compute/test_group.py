"""Real gloo processes against one learner on their joined data. Not all minibatches divide evenly."""

import numpy as np
import pytest
from programs import ROOT
from ranks import start_ranks, stored_transitions
from twin_updates import CASES, FIXTURES

from distrl.core.errors import InputError
from distrl.core.parameters import section
from distrl.core.ranks import Ranks

# What a rank's own share of the replay decides. The twin's AlphaZero draws nothing, so it has no moments.
OWN = ("counts", "priorities", "shares", "moments/", "value_moments", "so_far_scaling", "native_step")


def require_same_update(case, size=2):
    first, *others = (dict(np.load(f"{case}-{rank}.npz")) for rank in range(size))
    together, alone = section("together", first), section("alone", first)
    for other in others:
        for part in ("policy", "statistics", "progress"):
            np.testing.assert_equal(*(section(f"together/{part}", one) for one in (first, other)), case)
    if case not in ("erratic", "novelty-idle"):
        assert together.keys() == alone.keys()
        for name in alone:
            if not any(part in name for part in OWN):
                np.testing.assert_allclose(together[name], alone[name], 1e-3, 1e-5, err_msg=f"{case} {name}")
    moves = (
        abs(together[f"policy/{name}"] - one).max()
        for name, one in section("start", first).items()
        if "weight" in name
    )
    assert max(moves) > 1e-4, case
    return first, *others


@pytest.mark.slow
def test_two_ranks_make_the_same_updates_as_one_and_learn_why_the_other_fails(commands):
    """One rank's step is traced and the other's eager."""
    ranks = start_ranks(commands, *(("-m", "twin_updates", mode) for mode in ("traced", "eager")))
    assert [rank.ends_with(2).out for rank in ranks] == [
        "Rank 1 stopped: the gearbox jammed\n",
        "the gearbox jammed\n",
    ]
    assert "eagerly" not in ranks[0].err
    results = {case: require_same_update(case) for case in CASES}
    assert len({int(rank["valid"]) for rank in results["ppo-memory"]}) == 2  # so their weights differed
    assert results["ppo"][0]["together/figures/gradient_norm"] > 0.05  # so it was clipped
    assert 1 <= results["ppo-kl-stop"][0]["together/figures/epochs"] < 9
    assert results["ddpg"][0]["together/progress/updates"] == int(0.07 * (3 * 2 * 48 - 70))
    assert results["sac-idle"][0]["early_updates"] == 0
    searched = section("together", results["alphazero"][0])
    assert searched["learning/moments/count"] == 33 * searched["progress/updates"]

    td3 = results["td3"]
    chances = [len(one["rows"]) * one["priorities"][one["rows"]] / one["priorities"].sum() for one in td3]
    for rank, own in zip(td3, chances, strict=True):
        np.testing.assert_allclose(rank["importance"], (min(map(min, chances)) / own) ** 0.5, 1e-5)
        assert rank["capacity"] == 500_000
        np.testing.assert_equal(section("resumed", rank), section("together/learning", rank))
    for name in FIXTURES:
        (before,), after = stored_transitions(ROOT / "tests/fixtures" / name), stored_transitions(name)
        assert sorted(after[0] + after[1]) == sorted(before)
        assert min(map(len, after)) > 0.4 * len(before)


def test_a_minibatch_with_fewer_rows_than_ranks_is_refused():
    ranks = Ranks()
    ranks.size = 3
    with pytest.raises(InputError, match=r"ddpg\.batch_size is too small to share among 3"):
        ranks.shard(2, "ddpg.batch_size")
