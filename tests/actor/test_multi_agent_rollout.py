from collections import Counter
from dataclasses import replace

import numpy as np
import pyspiel
import pytest
import team_envs
from builders import state_and_rollout
from open_spiel.python.policy import TabularPolicy

from distrl.agent.layout import run_layout
from distrl.connectors.inputs import InputBuilder
from distrl.core.parameters import Parameters, PastVersion, Weights

LEDGER = ("env=team_envs:Ledger", "envs_per_actor=3", "ppo.rollout_length=6", "normalize_observations=false")


def stored_steps(fragments, slot):
    """A slot's valid steps in order, each with the observation that it is bootstrapped from."""
    for fragment in fragments:
        following = fragment.following("obs")
        for time in np.flatnonzero(fragment["valid"][:, slot]):
            names = ("obs", "action", "reward", "terminated", "truncated")
            yield (
                {name: fragment[name][time, slot].tolist() for name in names},
                following[time, slot].tolist(),
            )


@pytest.mark.parametrize("policies", ["{}", "{first: [player_0], rest: ['*']}"])
def test_each_reward_reaches_the_step_before_it_once_whoever_moves_and_wherever_fragments_end(policies):
    state, rollout = state_and_rollout(*LEDGER, "self_play=false", f"policies={policies}")
    envs, fragments = team_envs.LEDGERS[-3:], [rollout.collect() for _ in range(40)]
    for fragment in fragments:
        run_layout(state._config, state.spaces).spec.check(fragment)
    owners = {"": ["player_0", "player_1", "player_2"]}
    owners = owners if policies == "{}" else {"first": ["player_0"], "rest": ["player_1", "player_2"]}
    ends = Counter()
    for name, agents in owners.items():
        own = [one.policies.get(name, one) for one in fragments]
        for slot, (env, agent) in enumerate((env, agent) for env in envs for agent in agents):
            stored, true = list(stored_steps(own, slot)), env.steps[agent]
            assert len(stored) > 80 and len(true) - len(stored) in (0, 1)  # one may wait for its turn
            for number, (step, following) in enumerate(stored):
                assert step == {key: true[number][key] for key in step}
                if step["truncated"]:
                    assert following == true[number]["final"]
                elif not step["terminated"] and number + 1 < len(true):
                    assert following == true[number + 1]["obs"]
                ends.update(key for key in ("terminated", "truncated") if step[key])
    assert min(ends.values()) > 20 and len(ends) == 2


def test_an_episodes_return_is_the_sum_of_its_steps_across_fragments():
    _, rollout = state_and_rollout(*LEDGER, "self_play=false")
    envs, fragments = team_envs.LEDGERS[-3:], [rollout.collect() for _ in range(30)]
    true = []
    for steps in (steps for env in envs for steps in env.steps.values()):
        ends = [number + 1 for number, one in enumerate(steps) if one["terminated"] or one["truncated"]]
        true += [
            (sum(one["reward"] for one in part), len(part)) for part in np.split(np.array(steps), ends)[:-1]
        ]
    found = [
        pair for one in fragments for pair in zip(one["episode_return"], one["episode_length"], strict=True)
    ]
    assert sorted(found) == sorted(true)


@pytest.mark.parametrize(
    "keys", [["views.obs=-2:0", "views.reward=-1", "views.action=-1"], ["network.memory=4"]]
)
def test_the_learner_rebuilds_what_a_turn_taking_policy_saw(keys):
    state, rollout = state_and_rollout(
        *LEDGER, "self_play=false", "ppo.sequence_length=3", "ppo.learning_rate=0", *keys
    )
    state.update(rollout.collect())  # which gives the rewards' view its scale
    rollout.load(state.parameters)
    rollout.collect()
    for _ in range(8):
        assert state._learning.update(rollout.collect(), 0.0)["behavior_kl"] == pytest.approx(0, abs=1e-9)


def test_a_view_of_earlier_steps_holds_the_agents_own():
    state, rollout = state_and_rollout(*LEDGER, "self_play=false", "views.obs=-1:0")
    for fragment in [rollout.collect() for _ in range(8)]:
        inputs = InputBuilder(state.parts.views, state.parts.connectors)(fragment).steps["obs"]
        before, now = inputs[fragment["valid"].ravel()].reshape(-1, 2, 4).swapaxes(0, 1)
        assert (before[:, :2] == now[:, :2]).all() and (before[:, 2] == np.maximum(now[:, 2] - 1, 0)).all()


def always(choice, parameters, version):
    """A version of a policy for `Duel` that names one number."""
    arrays = {name: np.zeros_like(one) for name, one in parameters.weights.named().items()}
    arrays[max(name for name in arrays if name.endswith("bias"))][choice] = 50
    return Parameters(version, Weights.of(arrays), parameters.statistics)


@pytest.mark.parametrize("current_share", [0, 0.5])
def test_opponents_are_drawn_by_their_shares_and_their_steps_are_not_kept(current_share):
    state, rollout = state_and_rollout("env=team_envs:Duel", f"opponents.current_share={current_share}")
    weak, strong, learner = (
        always(choice, state.parameters, version) for choice, version in ((0, 1), (4, 2), (2, 3))
    )
    rollout.load(replace(learner, opponents=(PastVersion(weak, 0.2), PastVersion(strong, 0.8))))
    fragment = rollout.collect()
    valid, (against_weak, against_strong) = fragment["valid"], fragment.tallies["matches"][0, :2]
    games, rewards = valid.size / 2, Counter(fragment["reward"][valid].tolist())
    assert (fragment["action"][valid] == 2).all()
    assert against_weak.tolist() == [1, rewards[1], rewards[1]] and against_strong.tolist() == [
        2,
        0,
        rewards[-1],
    ]
    assert (
        rewards[0] / 2 == games - rewards[1] - rewards[-1] == pytest.approx(current_share * games, rel=0.15)
    )
    assert rewards[-1] / (rewards[1] + rewards[-1]) == pytest.approx(0.8, abs=0.06)
    assert valid[:, ::2].sum() == pytest.approx(valid[:, 1::2].sum(), rel=0.15)  # it plays either side


@pytest.mark.parametrize(
    "env", ["distrl/TicTacToe-v0", "openspiel:tic_tac_toe", "pettingzoo.classic.tictactoe_v3:env"]
)
def test_near_random_tictactoe_gives_each_player_its_known_mean_return(env):
    """The first player wins 58.5% of random games and loses 28.8%."""
    first = "player_1" if env.startswith("pettingzoo") else "player_0"
    _, rollout = state_and_rollout(
        f"env={env}",
        "algorithm=ppo",
        "self_play=false",
        f"policies={{x: [{first}], o: ['*']}}",
        "envs_per_actor=16",
        "ppo.rollout_length=256",
    )
    fragment = rollout.collect()
    x, o = (fragment.policies[name]["episode_return"] for name in "xo")
    assert x.mean() == pytest.approx(0.297, abs=0.09) and x.sum() == -o.sum()
    assert fragment.tallies["returns"].tolist() == [[[x.sum(), len(x)], [o.sum(), len(o)]]]


def test_a_poker_player_sees_only_its_information_state_and_earns_openspiels_mean():
    _, rollout = state_and_rollout(
        "env=openspiel:kuhn_poker", "self_play=false", "envs_per_actor=16", "ppo.rollout_length=256"
    )
    fragment, game = rollout.collect(), pyspiel.load_game("kuhn_poker")

    known = {tuple(one.information_state_tensor()) for one in TabularPolicy(game).states}
    assert {tuple(row[:-2]) for row in fragment["obs"][:-1][fragment["valid"]].tolist()} == known
    is_first = np.nonzero(fragment.done)[1] % 2 == 0
    assert fragment["episode_return"][is_first].mean() == pytest.approx(0.125, abs=0.08)  # of uniform play


@pytest.mark.parametrize(
    "game",
    ["kuhn_poker(players=3)", "goofspiel(num_cards=3)", "blackjack", "pig(winscore=10)", "tiny_hanabi"],
)
def test_openspiel_games_with_chance_more_players_or_simultaneous_moves_are_played_to_their_ends(game):
    state, rollout = state_and_rollout(f"env=openspiel:{game}", "envs_per_actor=2", "ppo.rollout_length=64")
    returns, loaded = rollout.collect()["episode_return"], pyspiel.load_game(game)
    assert (
        len(set(returns)) > 1
        and loaded.min_utility() <= returns.min()
        and returns.max() <= loaded.max_utility()
    )
    assert state._config.self_play == (game.partition("(")[0] not in ("blackjack", "tiny_hanabi"))
