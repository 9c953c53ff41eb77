import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import team_envs
from builders import state_and_rollout, train_for
from commands import rows

import distrl
from distrl.agent.multi_policy import loaded
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.config import yaml_text
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError
from distrl.learner.resuming import resumed

ROLES = "env=team_envs:Roles"
QUICK = (
    "envs_per_actor=8",
    "ppo.rollout_length=16",
    "ppo.learning_rate=0.01",
    "network.hidden=[16]",
    "ppo.epochs=4",
)
SHORT = {"actors": 1, "envs_per_actor": 4, "compile": "eager", "network": {"hidden": [8]}}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def picker(choice):
    return {"choice": choice, "action_mask": np.array([1, 1, 1, 0], np.int8)}


def saved(state, name):
    state.snapshot().write(Path(name))
    return name


@pytest.fixture(scope="module")
def roles(tmp_path_factory):
    """The file of a run in which both policies have learned their tasks."""
    state, rollout = state_and_rollout(ROLES, *QUICK)
    train_for(40, state, rollout)
    return saved(state, str(tmp_path_factory.mktemp("roles") / "roles.safetensors"))


def test_each_policy_learns_its_own_task_and_is_evaluated_by_name(roles):
    result = distrl.evaluate(roles)
    by_policy = result["mean_return_by_policy"]
    assert by_policy["picker"] == 4 and -0.6 < by_policy["aimer"] < 0  # at random, 1.33 and -2.67
    assert result["mean_return"] == pytest.approx((2 * by_policy["picker"] + by_policy["aimer"]) / 3)
    assert distrl.evaluate(distrl.load_policy(roles), workers=2) == result


def test_loaded_policies_act_together_by_agent_and_alone(roles):
    policies, aimer = distrl.load_policy(roles), distrl.load_policy(roles, policy="aimer")
    actions = policies.act({"picker_1": picker(2), "aimer": [0.5], "picker_0": picker(0)})
    assert list(actions) == ["picker_1", "aimer", "picker_0"] and sorted(policies) == ["aimer", "picker"]
    assert (actions["picker_0"], actions["picker_1"], policies.act(picker(1), agent="picker_0")) == (0, 2, 1)
    assert actions["aimer"] == aimer.act([0.5]) == pytest.approx(0.5, abs=0.2)
    assert policies["picker"].probabilities(picker(1))[1] > 0.9
    with pytest.raises(InputError, match="Did you mean 'aimer'"):
        distrl.load_policy(roles, policy="aimr")
    with pytest.raises(AttributeError, match=r"policy\[NAME\].value"):
        policies.value([0.5])
    with pytest.raises(InputError, match="Evaluate its whole run"):
        distrl.evaluate(aimer)


@pytest.mark.slow
def test_a_policy_is_exported_by_name(roles, commands):
    assert "--policy" in commands.run("export", roles, "out.onnx", status=2).err
    commands.run("export", roles, "out.onnx", "--policy", "aimer")
    session = onnxruntime.InferenceSession("out.onnx")
    (action, *_) = session.run(None, {session.get_inputs()[0].name: np.float32([[-0.5]])})
    np.testing.assert_allclose(action[0], distrl.load_policy(roles, policy="aimer").act([-0.5]), atol=1e-5)


def test_a_frozen_policy_acts_with_another_runs_weights_and_keeps_them(roles):
    keys = (f"policies.picker.init_from={roles}", "policies.picker.frozen=true", "network.hidden=[5]")
    state, rollout = state_and_rollout(ROLES, *QUICK, *keys)
    train_for(3, state, rollout)
    old, new = (
        RunDirectory(roles).checkpoint("latest").of_policy("picker"),
        state.snapshot().of_policy("picker"),
    )
    np.testing.assert_equal(new.policy, old.policy)
    assert state.progress.mean_return_by_policy["picker"] > 3.5
    assert state.progress.env_steps == 3 * 8 * 16  # the aimer's alone


@pytest.mark.parametrize("key", ["policies.picker.init_from", "init_from"])
def test_a_policy_starts_from_that_of_another_run_also_with_more_agents(roles, key):
    state, rollout = state_and_rollout(ROLES, "env_args.pickers=3", *QUICK[:2], f"{key}={roles}")
    train_for(1, state, rollout)
    assert state.progress.mean_return_by_policy["picker"] > 3.5
    assert (state.progress.mean_return_by_policy["aimer"] > -1.2) == (key == "init_from")


@pytest.mark.parametrize(
    ("script", "mean"),
    [("team_envs:names_its_choice", 4), ("team_envs:looks_at_the_env", 4), ("random", 4 / 3)],
)
def test_a_script_acts_in_training_and_evaluation_and_is_left_out_of_the_mean(script, mean):
    state, rollout = state_and_rollout(ROLES, *QUICK, f"policies.picker.script={script}")
    train_for(3, state, rollout)
    result = distrl.evaluate(saved(state, "run.safetensors"), episodes=60)
    for found in (state.progress.mean_return_by_policy, result["mean_return_by_policy"]):
        assert found["picker"] == pytest.approx(mean, abs=0.3)
    assert result["mean_return"] == pytest.approx(result["mean_return_by_policy"]["aimer"])


def test_a_script_that_returns_no_action_is_named():
    _, rollout = state_and_rollout(ROLES, *QUICK, "policies.picker.script=team_envs:names_nine")
    with pytest.raises(distrl.RunError, match="'names_nine' returned 9 for 'picker_0'"):
        rollout.collect()


def test_two_policies_start_from_a_released_run_that_had_one_and_no_central_critic():
    state, _ = state_and_rollout("env=team_envs:Aimers", f"init_from={FIXTURES / 'run-format-4-agents'}")
    old = RunDirectory(FIXTURES / "run-format-4-agents").latest()
    for name in ("same", "opposite"):
        np.testing.assert_equal(state.snapshot().of_policy(name).policy, old.policy)


@pytest.mark.parametrize("keys", ["{{init_from: {}, frozen: true}}", "{{script: random}}"])
def test_a_policy_that_was_frozen_goes_on_from_its_weights_and_a_scripted_one_starts_anew(roles, keys):
    before = state_and_rollout(ROLES, *QUICK, f"policies.picker={keys.format(roles)}")
    train_for(1, *before)
    state, rollout = state_and_rollout(ROLES, *QUICK, f"init_from={saved(before[0], 'before.safetensors')}")
    train_for(1, state, rollout)
    assert (state.progress.mean_return_by_policy["picker"] > 3.5) == ("frozen" in keys)
    assert state.progress.env_steps == 3 * 8 * 16


def test_a_frozen_policys_stored_keys_give_way_to_another_origin_or_to_training(roles):
    keys = ROLES, *QUICK, f"policies.picker={{init_from: {roles}, frozen: true}}"
    Path("frozen.yaml").write_text(yaml_text.dump(state_and_rollout(*keys)[0]._config.plain()))
    assert set(
        state_and_rollout("frozen.yaml", "policies.picker.frozen=false", "ppo.batch_size=384")[0].members
    ) == {"picker", "aimer"}
    other = state_and_rollout(ROLES, "envs_per_actor=1", "network.hidden=[3]")
    train_for(1, *other)
    state, _ = state_and_rollout(
        "frozen.yaml", f"policies.picker.init_from={saved(other[0], 'other.safetensors')}"
    )
    assert state.snapshot().of_policy("picker").config.network.hidden == (3,)


def test_a_resumed_run_keeps_each_policys_defaults_and_records_a_change_of_one():
    keys = [ROLES, *QUICK, "actors=1", "run_dir=run"]
    state, rollout = state_and_rollout(*keys)
    train_for(1, state, rollout)

    def changes(*more):
        start = resumed(Request(from_command_line([*keys, *more])), state.snapshot())
        return [(one.key, one.old, one.new) for one in start.stored.progress.changes]

    assert changes("resume_changed=true") == []
    assert changes("resume_changed=true", "policies.aimer.ppo.max_kl=0.5") == [
        ("policies.aimer.ppo.max_kl", 0.02, 0.5)
    ]
    with pytest.raises(InputError, match=r"policies.picker.ppo.epochs was 4, now 2.*resume_changed"):
        changes("policies.picker.ppo.epochs=2")


def test_a_stored_run_cannot_name_a_library_function_as_its_script():
    state, _ = state_and_rollout(ROLES, *QUICK, "policies.picker.script=random")
    stored = state.snapshot()
    entries = stored.config.policies | {
        "picker": stored.config.policies["picker"].model_copy(update={"script": "os:listdir"})
    }
    policies = loaded(
        replace(stored, config=stored.config.model_copy(update={"policies": entries})), None, False, 0
    )
    with pytest.raises(InputError, match="DISTRL_TRUST"):
        policies.act(".", agent="picker_0")


@pytest.mark.parametrize(("env", "size"), [("Neighbours", 2), ("NeighboursWithState", 3)])
@pytest.mark.parametrize("more", [[], ["policies={a: [agent_0], b: [agent_1]}"], ["env_workers=2"]])
def test_a_central_critic_knows_what_only_the_other_agent_sees(env, size, more):
    state, rollout = state_and_rollout(f"env=team_envs:{env}", *QUICK, "central_critic=true", *more)
    assert train_for(25, state, rollout)["explained_variance"] > 0.9
    rollout.close()
    policy = loaded(state.snapshot(), next(iter(state._config.policies)), False, 0)
    assert policy.act([0.2]) in (0, 1)
    assert policy.value([0.2], state=[0.2, -0.7, 7][:size]) == pytest.approx(-0.7, abs=0.15)
    with pytest.raises(InputError, match=f"needs {size} more values"):
        policy.value([0.2])


def test_a_critic_of_its_own_cannot_know_that():
    state, rollout = state_and_rollout("env=team_envs:Neighbours", *QUICK, "central_critic=false")
    assert train_for(25, state, rollout)["explained_variance"] < 0.1


def test_self_play_finds_the_dominant_move_and_its_rating_shows_it():
    state, rollout = state_and_rollout(
        "env=team_envs:Duel",
        *QUICK,
        "opponents.every=1500",
        "opponents.size=3",
        "steps=1e4",
        "ppo.reference_weight=0",
        "ppo.entropy_weight=0.01",
        "opponents.current_share=0.5",
    )
    metrics = train_for(40, state, rollout)
    result = distrl.evaluate(saved(state, "duel.safetensors"), episodes=400)
    assert result["losses"] == 0 and result["score"] == pytest.approx(
        0.9, abs=0.04
    )  # random play draws 1 in 5
    assert metrics["pool_size"] == 3 and state.progress.rating > 150
    assert distrl.evaluate("duel.safetensors", opponent="team_envs:names_two")["wins"] == 20
    assert distrl.evaluate("duel.safetensors", opponent=lambda observation: 4)["draws"] == 20
    assert distrl.evaluate("duel.safetensors", opponent="duel.safetensors")["draws"] == 20


def test_dqn_learns_against_a_pool_from_its_own_steps():
    dqn = "dqn={warmup_steps: 100, batch_size: 32, updates_per_step: 0.25, learning_rate: 0.01}"
    keys = (
        "algorithm=dqn",
        "self_play=true",
        "opponents={every: 200, current_share: 0}",
        "network.hidden=[16]",
    )
    state, rollout = state_and_rollout("env=team_envs:Duel", *keys, dqn, "steps=4000")
    while state.progress.env_steps < 2000:
        metrics = train_for(1, state, rollout)
    assert state.progress.env_steps == state.progress.episodes == metrics["replay_size"] / 2  # and each end
    assert distrl.evaluate(saved(state, "duel.safetensors"), episodes=100)["losses"] == 0


@pytest.mark.slow
def test_a_self_play_run_resumes_with_its_pool_and_reports_its_rating(commands):
    keys = {"env": "openspiel:kuhn_poker", "run_dir": "run", "opponents": {"every": 300, "size": 4}, **SHORT}
    keys["ppo"] = {"rollout_length": 32, "epochs": 1}
    first = distrl.train(**keys, steps=2000).summary
    before = RunDirectory("run").latest().learning
    second = distrl.train(**keys, steps=first["env_steps"] + 1).summary
    after = RunDirectory("run").latest().learning
    assert second["updates"] == first["updates"] + 1 and len(before["pool/members"]) == 4
    assert len({*before["pool/members"][:, 0]} & {*after["pool/members"][:, 0]}) >= 3
    assert rows("run")[-1]["rating"] == second["rating"]
    commands.run("report", "run", "--out", "page.html")
    assert "Elo rating" in Path("page.html").read_text()
    assert json.loads(commands.run("eval", "run", "--opponent", "run", "--json").out)["episodes"] == 20
    played = subprocess.run(
        [sys.executable, "-m", "distrl", "play", "run"], input="Bet\n", text=True, capture_output=True
    )
    assert "You play player_0" in played.stdout and "with a return of" in played.stdout
    assert "distrl plays" not in played.stdout and played.stdout.split("\n")[2] in "012"  # its own card alone


@pytest.mark.slow
def test_policies_with_a_replay_resume_with_their_own_and_a_notebooks_script_reaches_the_actor(
    caplog, commands
):
    settings = {"warmup_steps": 64, "batch_size": 16, "updates_per_step": 0.1}
    keys = {"env": team_envs.Aimers, "algorithm": "sac", "ddpg": settings, "eval_every": None, **SHORT}
    distrl.train(**keys, steps=600, run_dir="run")
    held = rows("run")[-1]["replay_size_by_policy/opposite"]
    distrl.train(**keys, steps=800, run_dir="run")
    last = rows("run")[-1]
    assert last["replay_size_by_policy/opposite"] == last["replay_size_by_policy/same"] > held > 250
    assert "replay" not in caplog.text
    commands.run("report", "run", "--out", "page.html")
    assert "Return of opposite" in Path("page.html").read_text()
    policies = {"same": {"init_from": "run", "frozen": True}, "opposite": {"network": {"hidden": [4]}}}
    assert distrl.train(env=team_envs.Aimers, policies=policies, steps=1, **SHORT).summary["updates"] == 1
    policies["same"] = {"script": lambda observation: observation}
    summary = distrl.train(env=team_envs.Aimers, policies=policies, steps=1, **SHORT).summary
    assert summary["mean_return_by_policy"]["same"] == 0


def test_a_run_with_several_policies_stored_in_format_9_acts_as_it_did_and_resumes():
    run = shutil.copytree(FIXTURES / "run-format-9", Path("run"))
    recorded, policies = np.load(run / "played.npz"), distrl.load_policy(run)
    for agent in ("same_0", "opposite_0"):
        np.testing.assert_allclose(
            [policies.act(one, agent=agent) for one in recorded["obs"]], recorded[agent], atol=1e-5
        )
    before = RunDirectory(run).latest()
    after = distrl.train(
        run / "config.yaml", steps=before.progress.env_steps + 1, resume_changed=True
    ).summary
    assert after["updates"] == before.progress.updates + 1 and rows(run)[-1]["pool_size"] == 2


def test_a_run_that_stored_one_policy_for_two_roles_resumes_with_one_by_its_first_command():
    run = shutil.copytree(FIXTURES / "run-format-4-agents", Path("run"))
    before = RunDirectory(run).latest()
    keys = {"env": "team_envs:Aimers", "ppo": {"rollout_length": 8}, "run_dir": "run", **SHORT}
    assert (
        distrl.train(**keys, steps=before.progress.env_steps + 1).summary["updates"]
        == before.progress.updates + 1
    )
    after = RunDirectory(run).latest()
    assert (
        not (after.config.policies or after.config.central_critic)
        and after.policy.keys() == before.policy.keys()
    )
