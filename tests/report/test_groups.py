from written_runs import write_run

from distrl.report.groups import differing_keys, group_seeds
from distrl.report.runs import read_runs


def groups():
    return group_seeds(read_runs(["."]))


def test_runs_that_differ_only_in_seed_and_directory_are_one_group():
    write_run("a", seed=10, metrics_port=9000), write_run("b", seed=2, metrics_port=0)
    write_run("c", env="B-v1")
    assert [(one.env, [run.name for run in one.runs]) for one in groups()] == [
        ("A-v1", ["b", "a"]),
        ("B-v1", ["c"]),
    ]


def test_a_run_from_before_a_key_existed_joins_those_that_have_its_default():
    write_run("old", version=1), write_run("new", version=1, seed=1, actor_device="cpu", init_from=None)
    write_run("tuned", version=1, seed=2, actor_device="cpu", init_from="old")
    assert [(one.name, len(one.runs)) for one in groups()] == [("init_from=null", 2), ("init_from=old", 1)]


def test_a_name_holds_only_the_keys_that_set_its_group_apart():
    write_run("a", actors=2, envs_per_actor=8, gamma=0.9, ppo={"epochs": 4})
    write_run("b", actors=16, envs_per_actor=1, gamma=0.9, ppo={"epochs": 4})
    write_run("c", algorithm="sac", actors=2, envs_per_actor=2, gamma=0.9, ddpg={"tau": 0.1})
    assert [one.name for one in groups()] == ["ppo actors=2", "ppo actors=16", "sac"]
    assert differing_keys(groups()) == ["algorithm", "actors", "envs_per_actor"]


def test_a_grids_own_keys_name_its_groups():
    for rate in (0.1, 0.01):
        write_run(
            f"ppo.learning_rate={rate}", actors=rate, ppo={"learning_rate": {"start": rate, "end": rate}}
        )
    assert [one.name for one in groups()] == ["ppo.learning_rate=0.01", "ppo.learning_rate=0.1"]


def test_values_that_only_look_alike_are_kept_apart():
    for name, arguments in zip("abc", ({"x": 1}, {"x": "1"}, {}), strict=True):
        write_run(name, env_args=arguments)
    assert {one.name for one in groups()} == {"env_args.x=1", 'env_args.x="1"', "env_args.x=not set"}


def test_unfinished_runs_count_only_while_none_has_finished():
    write_run("a", [1], "failed", seed=0), write_run("b", [3], "interrupted", seed=1)
    assert groups()[0].final("mean_return")[::2] == (2, 2)
    write_run("c", [50], seed=2)
    assert groups()[0].final("mean_return") == (50, None, 1)


def test_a_run_that_changed_a_key_is_not_averaged_with_those_that_always_had_its_value():
    write_run("plain", ppo={"epochs": 4})
    summary = write_run("changed", seed=1, ppo={"epochs": 4}) / "summary.json"
    summary.write_text('{"changes": [{"step": 100, "key": "ppo.epochs", "old": 10, "new": 4}]}')
    names = {one.runs[0].name: one.name for one in groups()}
    assert len(names) == 2 and "ppo.epochs was 10" in names["changed"] and "step 100" in names["changed"]
