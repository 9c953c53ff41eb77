"""Real gloo processes against one learner on the same data. Batches do not divide evenly among them."""

import numpy as np
import pytest
from ranks import start_ranks
from twin_updates import CASES

from distrl.core.errors import InputError
from distrl.core.parameters import section
from distrl.core.ranks import Ranks


def require_same_update(case, size=2):
    first, *others = (dict(np.load(f"{case}-{rank}.npz")) for rank in range(size))
    together, alone = section("together", first), section("alone", first)
    for other in others:
        for part in ("together/policy", "together/statistics"):
            np.testing.assert_equal(section(part, other), section(part, first), err_msg=case)
    if case != "erratic":
        assert together.keys() == alone.keys()
        for name in alone.keys() - {"figures/native_step"}:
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
    ranks = start_ranks(commands, *(("-m", "twin_updates", mode, *CASES) for mode in ("traced", "eager")))
    assert [rank.ends_with(2).out for rank in ranks] == [
        "Rank 1 stopped: the gearbox jammed\n",
        "the gearbox jammed\n",
    ]
    assert "eagerly" not in ranks[0].err
    results = {case: require_same_update(case) for case in CASES if case != "mishap"}
    assert results["ppo-memory"][0]["valid"] < 48  # so portions of a minibatch differed in valid rows
    assert results["ppo"][0]["together/figures/gradient_norm"] > 0.05  # so it was clipped
    assert 1 <= results["ppo-kl-stop"][0]["together/figures/epochs"] < 9
    assert results["ddpg"][0]["together/updates"] == int(0.07 * (3 * 2 * 48 - 70))


def test_a_minibatch_with_fewer_rows_than_ranks_is_refused():
    ranks = Ranks()
    ranks.size = 3
    with pytest.raises(InputError, match=r"ddpg\.batch_size is too small to share among 3"):
        ranks.shard(2, "ddpg.batch_size")
