import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from commands import rows, summary
from ranks import stored_transitions, transitions
from storage import contents

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint, read_arrays, write_arrays
from distrl.core.interfaces import Hardware
from distrl.core.ranks import ALONE
from distrl.learner.distributed.restoring import ReplayLoader
from distrl.learner.state import TrainState

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-4-ppo"


@pytest.fixture
def stored_run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def newest(run):
    return max(run.glob("checkpoints/step-*"))


def test_a_run_stored_in_format_4_acts_as_its_weights_say(stored_run):
    w = safetensors.numpy.load_file(newest(stored_run))
    obs = np.array([0.6, -0.8, 1.5])
    x = (obs - w["statistics/normalize/mean"]) / np.sqrt(w["statistics/normalize/variance"])
    x = np.tanh(w["policy/policy.layers.0.weight"] @ x + w["policy/policy.layers.0.bias"])
    torque = 2 * (w["policy/policy.layers.1.weight"] @ x + w["policy/policy.layers.1.bias"])
    np.testing.assert_allclose(distrl.load_policy(stored_run).act(obs), torque, rtol=1e-4)
    assert distrl.load_policy(stored_run, checkpoint="best").act(obs).shape == (1,)


def test_a_stored_policy_with_images_and_memory_acts_as_it_did_in_the_release_that_made_it():
    run = FIXTURE.with_name("run-format-4-images")
    recorded, policy = np.load(run / "played.npz"), distrl.load_policy(run)
    seen = [{key: recorded[key][t] for key in ("steps", "action_mask", "camera")} for t in range(20)]
    assert [policy.act(observation) for observation in seen] == recorded["action"].tolist()


@pytest.mark.parametrize(
    "name", ["run-format-4-ppo", "run-format-4-images", "run-format-4-masks", "run-format-5"]
)
def test_a_stored_run_resumes(name, tmp_path):
    stored_run = shutil.copytree(FIXTURE.with_name(name), tmp_path / "run")
    before, old_rows = summary(stored_run), rows(stored_run)
    run = distrl.train(stored_run / "config.yaml", run_dir=stored_run, steps=before["env_steps"] + 1)
    assert run.summary["updates"] == before["updates"] + 1
    assert rows(stored_run)[:-1] == old_rows


def test_a_sac_run_stored_in_format_4_acts_as_it_did_and_resumes_with_its_replay(tmp_path, caplog):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-4-sac"), tmp_path / "run")
    recorded, policy = np.load(stored_run / "played.npz"), distrl.load_policy(stored_run)
    np.testing.assert_allclose([policy.act(obs) for obs in recorded["obs"]], recorded["action"], atol=1e-5)
    before, held = summary(stored_run), rows(stored_run)[-1]["replay_size"]
    after = distrl.train(
        stored_run / "config.yaml", run_dir=stored_run, steps=before["env_steps"] + 1
    ).summary
    assert after["updates"] - before["updates"] == after["env_steps"] - before["env_steps"] > 0
    assert rows(stored_run)[-1]["replay_size"] > held > 128
    assert "replay" not in caplog.text


def test_a_run_that_two_ranks_stored_in_format_6_resumes_on_one_with_all_steps_and_priorities(tmp_path):
    directory = RunDirectory(shutil.copytree(FIXTURE.with_name("run-format-6-ranks"), tmp_path / "run"))
    stored, (first, second) = directory.latest(), stored_transitions(directory.path)
    assert len(first) + len(second) == stored.progress.env_steps
    loader = ReplayLoader(ALONE, directory)
    hardware = Hardware("cpu", "eager")
    state = TrainState(stored.config, stored.spaces, hardware, stored, loader.blocks, loader.own_state)
    assert sorted(transitions([state.replay_store.block(0)])) == sorted(first + second)
    before = np.concatenate([stored.learning[name] for name in ("priorities", "ranks/1/priorities")])
    np.testing.assert_array_equal(np.sort(state.snapshot().learning["priorities"]), np.sort(before))


def test_a_steered_run_stored_in_format_7_acts_as_it_did_and_repeats_its_call_with_consent(monkeypatch):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-7"), Path("run"))
    recorded, best = np.load(stored_run / "played.npz"), distrl.load_policy(stored_run, checkpoint="best")
    for name, method in (("action", best.act), ("value", best.value)):
        np.testing.assert_allclose(list(map(method, recorded["obs"])), recorded[name], atol=1e-4)
    (call,) = RunDirectory(stored_run).checkpoint(512).progress.calls.replay()
    assert (call.method, call.args, type(call.args[1])) == ("set_wrapper_attr", ("g", 2), np.float32)
    with pytest.raises(distrl.InputError, match="DISTRL_TRUST=call:Pendulum-v1/set_wrapper_attr"):
        distrl.train(stored_run / "config.yaml", steps=1025)
    monkeypatch.setenv("DISTRL_TRUST", "call:Pendulum-v1/set_wrapper_attr")
    assert distrl.train(stored_run / "config.yaml", steps=1025).summary["changes"][0]["key"] == "ppo.epochs"
    assert rows(stored_run)[-1]["env_calls"] == 1


def test_a_dqn_run_stored_in_format_8_acts_as_it_did_and_resumes_with_its_replay_and_demonstrations(caplog):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-8"), Path("run"))
    recorded, policy = np.load(stored_run / "played.npz"), distrl.load_policy(stored_run)
    seen = [(policy.value(obs), policy.act(obs)) for obs in recorded["obs"]]
    np.testing.assert_allclose(seen, np.column_stack([recorded["value"], recorded["action"]]), atol=1e-4)
    before, held = summary(stored_run), rows(stored_run)[-1]["replay_size"]
    keys = {"steps": before["env_steps"] + 1, "demonstrations": "run/shown.jsonl"}
    assert distrl.train(stored_run / "config.yaml", **keys).summary["updates"] > before["updates"]
    assert rows(stored_run)[-1]["replay_size"] > held
    assert "replay" not in caplog.text


def test_a_game_stored_in_format_4_plays_as_it_did_and_resumes_with_its_replay(tmp_path, caplog):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-4"), tmp_path / "run")
    recorded, policy = np.load(stored_run / "played.npz"), distrl.load_policy(stored_run)
    positions = zip(recorded["board"], recorded["action_mask"], strict=True)
    moves = [policy.act({"board": board, "action_mask": mask}) for board, mask in positions]
    assert moves == recorded["action"].tolist()
    assert len(RunDirectory(stored_run).latest().spaces.symmetries) == 8
    before, held = summary(stored_run), rows(stored_run)[-1]["replay_size"]
    after = distrl.train(stored_run / "config.yaml", run_dir=stored_run, steps=193).summary
    assert after["updates"] - before["updates"] == (after["env_steps"] - before["env_steps"]) / 32 > 0
    assert rows(stored_run)[-1]["replay_size"] > held > 192
    assert "replay" not in caplog.text


@pytest.mark.parametrize("name", ["run-format-4-masks", "run-format-5"])
def test_a_stored_policy_with_masks_and_a_view_of_rewards_acts_as_it_did(name):
    recorded, policy = (
        np.load(FIXTURE.with_name(name) / "played.npz"),
        distrl.load_policy(FIXTURE.with_name(name)),
    )
    for observation, mask, action in zip(
        recorded["obs"], recorded["action_mask"], recorded["action"], strict=True
    ):
        policy.reset()
        assert policy.act(observation, {"action_mask": mask}) == action
    with pytest.raises(distrl.InputError, match=r"trained with masks; call policy.act\(observation, info\)"):
        policy.act(observation)


def test_a_feature_that_a_stored_normaliser_never_saw_move_keeps_its_scale(stored_run):
    arrays, text, version = read_arrays(newest(stored_run), "checkpoint", 4)
    arrays["statistics/normalize/variance"][:] = 0
    write_arrays(newest(stored_run), version, arrays, text)
    np.testing.assert_allclose(distrl.load_policy(stored_run).connectors["normalize"].scaling.scale, 1e4)


def test_a_run_that_failed_in_its_warm_up_is_not_replaced(tmp_path):
    directory = RunDirectory(shutil.copytree(FIXTURE.with_name("run-format-4-sac"), tmp_path / "run"))
    stored = directory.latest()
    stored.progress.updates = 0
    directory.save(stored)
    directory.end({"status": "failed", "updates": 0, "env_steps": stored.progress.env_steps})
    assert directory.resume_point().progress == stored.progress


def test_a_newer_replay_format_asks_for_an_upgrade(tmp_path):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-4-sac"), tmp_path / "run")
    safetensors.numpy.save_file({"a": np.zeros(1)}, next(stored_run.glob("replay/block-*")), {"format": "99"})
    with pytest.raises(distrl.InputError, match=r"replay format 99.*Upgrade distrl"):
        distrl.train(stored_run / "config.yaml", run_dir=stored_run, steps=1000)


def test_any_damage_is_found(stored_run):
    path, rng = newest(stored_run), np.random.default_rng(0)
    whole = path.read_bytes()
    for place in rng.integers(len(whole), size=150):
        flipped = whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint):
                Checkpoint.read(path)


def test_only_resuming_falls_back_from_a_torn_checkpoint_to_the_one_before(stored_run, caplog):
    torn = newest(stored_run)
    torn.write_bytes(torn.read_bytes()[:-1])
    assert RunDirectory(stored_run).resume_point().progress.env_steps < rows(stored_run)[-1]["env_steps"]
    assert torn.name in caplog.text
    for use in (distrl.load_policy, lambda old: distrl.train(env="Pendulum-v1", init_from=old)):
        with pytest.raises(distrl.InputError, match=f"{torn.name} is damaged.*goes on from step-0+512"):
            use(stored_run)


@pytest.mark.parametrize(
    "command",
    ["eval run", "play run", "export run out.onnx", "ope logs.csv --policy run", "check {new} init_from=run"],
)
def test_no_command_takes_an_older_checkpoint_for_a_damaged_one(stored_run, commands, command):
    torn = newest(stored_run)
    torn.write_bytes(torn.read_bytes()[:-1])
    Path("logs.csv").write_text("episode,obs,action,reward\n0,0,0,0\n")
    refused = commands.run(*command.format(new="env=Pendulum-v1").split(), status=2)
    assert f"{torn.name} is damaged" in refused.err
    assert not refused.out


def test_a_newer_format_asks_for_an_upgrade(stored_run):
    safetensors.numpy.save_file({"a": np.zeros(1)}, newest(stored_run), {"format": "99"})
    with pytest.raises(distrl.InputError, match="Upgrade distrl"):
        distrl.load_policy(stored_run)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_format_before_4_is_refused_by_name_and_the_run_is_left_as_it_was(stored_run, version):
    path = newest(stored_run)
    arrays, text, _ = read_arrays(path, "checkpoint", 4)
    write_arrays(path, version, arrays, text)
    before, message = contents(stored_run), f"{path.name} has checkpoint format {version}.*4 to 9. Train"
    with pytest.raises(distrl.InputError, match=message):
        distrl.load_policy(stored_run)
    with pytest.raises(distrl.InputError, match=message):
        distrl.train(stored_run / "config.yaml", steps=10_000)
    with pytest.raises(distrl.InputError, match=message):
        distrl.train(env="Pendulum-v1", init_from=stored_run)
    assert contents(stored_run).items() >= before.items()


def test_format_4s_last_episodes_become_the_mean_return():
    progress = RunDirectory(FIXTURE).latest().progress
    assert progress.mean_return == summary(FIXTURE)["mean_return"]
    assert (progress.mean_episode_length, progress.recent_episodes) == (200, progress.episodes)


def test_a_nan_is_never_written(stored_run):
    path = newest(stored_run)
    whole = path.read_bytes()
    with pytest.raises(distrl.RunError, match="learning/adam"):
        replace(Checkpoint.read(path), learning={"adam": np.array(np.nan)}).write(path)
    assert path.read_bytes() == whole


def test_the_next_learner_removes_what_a_killed_one_left_half_written(stored_run):
    (stored_run / "replay").mkdir()
    (stored_run / ".notes.txt.part").touch()
    before = set(stored_run.rglob("*"))
    for name in ("checkpoints/.step-9.safetensors", "replay/.block-3.safetensors", ".summary.json"):
        (stored_run / f"{name}.part").touch()
    with RunDirectory(stored_run).claimed():
        assert set(stored_run.rglob("*")) == before | {stored_run / ".lock"}


def test_a_checkpoint_that_does_not_fit_its_config_is_named_on_resuming(stored_run):
    path = newest(stored_run)
    stored = Checkpoint.read(path)
    replace(stored, learning={name: np.zeros(7) for name in stored.learning}).write(path)
    with pytest.raises(DamagedCheckpoint, match=path.name):
        distrl.train(stored_run / "config.yaml", run_dir=stored_run, steps=10_000)


def test_a_replay_block_of_another_form_is_left_out_on_resuming(tmp_path, caplog):
    stored_run = shutil.copytree(FIXTURE.with_name("run-format-4-sac"), tmp_path / "run")
    (path,) = stored_run.glob("replay/block-*")
    block = safetensors.numpy.load_file(path)
    write_arrays(path, 1, block | {"obs": block["obs"][:, :2].copy()})
    directory = RunDirectory(stored_run)
    stored = directory.latest()
    TrainState(stored.config, stored.spaces, Hardware("cpu", "eager"), stored, directory.replay.read)
    assert path.name in caplog.text
