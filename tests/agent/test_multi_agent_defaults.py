from pathlib import Path

import pytest
from builders import resolve

from distrl.agent.layout import acts_in_lockstep, run_layout
from distrl.config import yaml_text
from distrl.config.policies import assigned_agents, policy_specs
from distrl.core.errors import InputError

ROLES, DUEL = "env=team_envs:Roles", "env=team_envs:Duel"
TICTACTOE = "env=pettingzoo.classic.tictactoe_v3:env"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([ROLES], {"picker": ["picker_0", "picker_1"], "aimer": ["aimer"]}),
        (["env=team_envs:Aimers"], {"same": ["same_0"], "opposite": ["opposite_0"]}),
        (["env=team_envs:Aimers", "policies={}"], {}),
        (["env=team_envs:Aimers", "policies.all='*'"], {"all": ["same_0", "opposite_0"]}),
        (
            [ROLES, "policies.picker_1.script=random"],
            {"picker_1": ["picker_1"], "picker_0": ["picker_0"], "aimer": ["aimer"]},
        ),
        (
            [ROLES, "policies={lead: [picker_1], rest: [picker_*]}"],
            {"lead": ["picker_1"], "rest": ["picker_0"], "aimer": ["aimer"]},
        ),
    ],
)
def test_agents_share_a_policy_by_role_unless_the_config_says_otherwise(keys, expected):
    config, spaces = resolve(*keys)
    assert assigned_agents(config.policies, spaces.agents) == expected


def test_each_policy_gets_the_defaults_of_its_own_spaces_and_its_share_of_the_batch():
    keys = ("policies.aimer.network.hidden=[8]", "ppo.epochs=3", "ppo.batch_size=1536", "actors=2")
    config, spaces = resolve(ROLES, *keys, "ppo.rollout_length=128")
    picker, aimer = (one.config for one in policy_specs(config, spaces))
    assert (picker.action_mask, picker.normalize_observations, picker.ppo.max_kl) == (
        "observation",
        False,
        None,
    )
    assert (aimer.action_mask, aimer.normalize_observations, aimer.ppo.max_kl) == ("none", True, 0.02)
    assert (
        aimer.network.hidden == (8,) != picker.network.hidden and aimer.ppo.epochs == picker.ppo.epochs == 3
    )
    assert (picker.ppo.batch_size, aimer.ppo.batch_size) == (1024, 512)
    assert run_layout(config, spaces).demand.fragments == 2


def test_the_keys_of_an_only_policy_are_the_runs_and_it_acts_in_lockstep():
    config, spaces = resolve("env=team_envs:Neighbours", "policies.agent.network.hidden=[8]")
    assert config.network.hidden == (8,) and acts_in_lockstep(config, spaces)


@pytest.mark.parametrize(
    ("keys", "competes"),
    [
        ([DUEL], True),
        ([TICTACTOE], True),
        (["env=pettingzoo.classic.rps_v2:env"], True),
        (["env=distrl/TicTacToe-v0", "algorithm=ppo"], True),
        ([ROLES], False),
        (["env=team_envs:Ledger", "env_args.agents=2"], False),
        ([DUEL, "policies.player_1.script=random"], False),
        ([DUEL, "record=true"], False),
        ([DUEL, "algorithm=dqn"], False),
    ],
)
def test_self_play_is_on_where_ppo_trains_both_sides_of_a_zero_sum_game(keys, competes):
    config, _ = resolve(*keys)
    assert config.self_play == competes and (config.eval_opponent == "random") == competes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["env=CartPole-v1", "self_play=true"], "self_play is for several agents"),
        ([ROLES, "policies={}"], "different spaces"),
        ([ROLES, "policies.all='*'"], "'picker_0' and 'aimer', whose spaces differ"),
        ([ROLES, "policies.pickr.frozen=true"], "Did you mean 'picker'"),
        (
            [ROLES, "policies.a=[pocker_*]"],
            r"names 'pocker_\*', which is no agent.*picker_0, picker_1, aimer",
        ),
        ([ROLES, "policies={a: [picker_*], b: [picker_0]}"], "policies.b has no agent"),
        ([ROLES, "policies.a/b=[aimer]"], "letters, digits"),
        ([ROLES, "policies.aimer.frozn=true"], "unknown key 'policies.aimer.frozn'. Did you mean 'frozen'"),
        ([ROLES, "policies.aimer.network.hiden=[3]"], "'aimer'.*network.hidden"),
        ([ROLES, "policies.aimer.ppo=3"], "'aimer'.*should be a section"),
        ([ROLES, "policies.aimer.frozen=true"], "Set policies.aimer.init_from"),
        ([ROLES, "policies.aimer.ppo.rollout_length=8"], "must agree"),
        ([ROLES, "policies.aimer.ppo.batch_size=8"], "for the whole run"),
        ([ROLES, "policies.aimer.script=team_envs:names_too"], "Did you mean 'names_two'"),
        ([ROLES, "policies.aimer.script=perfect"], "should be random or module:function"),
        ([ROLES, "record=true"], "several policies cannot have record"),
        ([DUEL, "policies.player.script=random"], "nothing to train"),
        ([DUEL, "self_play=true", "stop_return=1"], "Remove stop_return"),
        ([DUEL, "teams=[[player_0]]"], "each agent to one team"),
        ([DUEL, "eval_opponent=rollout"], "searches"),
        ([TICTACTOE, "algorithm=dqn"], "take turns.*algorithm=ppo"),
        (["env=openspiel:kuhn_poker", "algorithm=alphazero"], "cannot search.*algorithm=ppo"),
        (
            ["env=distrl/TicTacToe-v0", "algorithm=ppo", "central_critic=true"],
            "no state for a central critic",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(keys, message):
    with pytest.raises(InputError, match=message):
        resolve(*keys)


def test_an_override_says_if_a_stored_policy_keeps_its_own_value_and_can_remove_all_policies(caplog):
    Path("roles.yaml").write_text(yaml_text.dump(resolve(ROLES)[0].plain()))
    resolve("roles.yaml", "ppo.entropy_weight=0.2")
    assert "set policies.aimer.ppo.entropy_weight" in caplog.text
    Path("aimers.yaml").write_text(yaml_text.dump(resolve("env=team_envs:Aimers")[0].plain()))
    assert resolve("aimers.yaml", "policies={}")[0].policies == {}
