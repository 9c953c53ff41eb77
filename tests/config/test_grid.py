import re
from pathlib import Path

import pytest

from distrl.config.grid import plan
from distrl.config.sources import flattened, from_command_line
from distrl.core.arguments import encoded
from distrl.core.errors import InputError


def values(key, *arguments):
    return [encoded(flattened(cell.given.keys)[key]) for cell in plan(["env=A-v1", *arguments]).cells]


def directories(*arguments):
    return [cell.given.keys["run_dir"] for cell in plan(arguments).cells]


def test_lists_make_their_product_with_a_directory_for_each_cell():
    grid = plan(["ppo-cartpole", "seed=0,1", "ppo.epochs=4,10", "run_dir=g"])
    assert [
        (cell.label, keys["seed"], keys["ppo"]["epochs"], keys["stop_return"], Path(keys["run_dir"]))
        for cell in grid.cells
        for keys in [cell.given.keys]
    ] == [
        (f"seed={seed} ppo.epochs={epochs}", seed, epochs, 475, Path(f"g/ppo.epochs={epochs},seed={seed}"))
        for seed in (0, 1)
        for epochs in (4, 10)
    ]


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("env", "A-v1, ALE/B-v5", ["A-v1", "ALE/B-v5"]),
        ("env", "openspiel:hex(a=1,b=2),openspiel:go", ["openspiel:hex(a=1,b=2)", "openspiel:go"]),
        ("network.hidden", "[32,32],[64, 64],[]", [[32, 32], [64, 64], []]),
        ("ppo.learning_rate", "1e-3, 3e-4", [0.001, 0.0003]),
        ("ppo.minibatch_size", "64,128", [64, 128]),
        ("ppo.target_kl", "null,0.02", [None, 0.02]),
        ("device", "cpu,cuda:1", ["cpu", "cuda:1"]),
        ("connectors", "[],[flatten, rnd]", [[], ["flatten", "rnd"]]),
        ("env_args.g", "5,9.8", [5, 9.8]),
        ("env_args.colour", "red,green", ["red", "green"]),
        ("env_args.mixed", "it's?, 3, None", ["it's?", 3, None]),
        ("env_args.size", "(3,3),(4, 4)", [{"__tuple__": [3, 3]}, {"__tuple__": [4, 4]}]),
        ("network.encoder_args.order", "b,a", ["b", "a"]),
        ("env_args.slippery", "true,false", [True, False]),
        ("env_args.name", "'a,b',\"c\"", ["a,b", "c"]),
    ],
)
def test_a_list_is_split_at_its_outer_commas(key, text, expected):
    assert values(key, f"{key}={text}") == expected


def test_sections_can_be_listed():
    assert values("ppo.clip_range.end", "ppo.clip_range={start: 1, end: 0.1},{start: 1, end: 0.2}") == [
        0.1,
        0.2,
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["network.hidden=[64,64]"],
        ["env_args={a: 1, b: 2}"],
        ["env_args.size='3,4'"],
        ["env_args.size=(3,4)"],
        ["env_args.words='red,green'"],
        ["env_args.odd=a]: [b,c]"],
        ["env=openspiel:hex(a=1,b=2)"],
        ["run_dir=a,b", "init_from=c,d", "keys=e,f", "record=g,h", "ope_dataset=1,2", "ope_columns.obs=x,y"],
        ["seed=0,1", "seed=2"],
        ["seed=3 # or 4,5"],
    ],
)
def test_a_comma_within_one_value_makes_no_grid(arguments):
    arguments = ["env=A-v1", *arguments]
    assert plan(arguments) == from_command_line(arguments)


def test_cells_keep_their_directories_when_values_are_added_or_arguments_reordered():
    before = directories("env=A-v1", "seed=0,1", "gamma=0.9,0.99")
    assert set(before) < set(directories("gamma=0.5,.99,9e-1", "seed=2,1,0", "steps=5", "env=A-v1"))
    assert not set(before) & set(directories("env=A-v1", "seed=0,1", "gamma=0.9,0.99", "ppo.epochs=2"))


def test_grids_that_start_from_other_runs_have_other_directories():
    origins = [], ["init_from=a"], ["init_from=b"], ["init_from=./b/"]
    assert len({plan(["env=A-v1", "seed=0,1", *origin]).directory for origin in origins}) == 3


def test_any_values_get_short_distinct_names_inside_the_grids_directory():
    long = "x" * 300
    texts = ["../../a", "a/b", "a_b", "A_b", "", "$(x) <b>", f"{long}1", f"{long}2"]
    paths = [Path(one) for one in directories("env=A", "run_dir=g", f"env_args.x={str(texts)[1:-1]}")]
    assert len({path.name.lower() for path in paths}) == len(texts)
    assert all(path.parent == Path("g") and re.fullmatch(r"[\w.=+-]{1,130}", path.name) for path in paths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            [f"{key}=1,2,3,4,5,6,7" for key in ("seed", "steps", "actors")],
            "343 runs; the limit for a grid is 256",
        ),
        (["steps=1,000,000"], "looks like one number"),
        (["ppo.learning_rate=0,001"], "a point for decimals"),
        (["ppo.learning_rate=1e-3,0.001"], "the same run twice"),
        (["network.hidden=64,64"], "goes in brackets"),
        (["env_args.size=1,000"], "For one text, write \"env_args.size='1,000'\""),
        (["env_args.separator=,"], "For one text, write"),
        (["connectors=flatten,rnd"], "'connectors=[flatten,rnd]'"),
        (["seed=[0,1,2]"], "without brackets: seed=0,1,2"),
        (["algorithm=[ppo, sac]"], "without brackets: algorithm=ppo,sac"),
        (["ppo.learning_rate=[1e-3,1e-4]"], "without brackets: ppo.learning_rate=0.001,0.0001"),
        (["seed=0,1", "run_dir="], "should name a directory"),
    ],
)
def test_a_mistaken_list_is_refused_with_the_fix(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(["env=A-v1", *arguments])


@pytest.mark.parametrize("line", ["seed: [0, 1]", "seed: 0,1", "seed:\n- 0\n- 1"])
def test_a_list_of_seeds_in_a_file_is_sent_to_the_command_line(line):
    Path("mine.yaml").write_text(f"env: A-v1\nnetwork: {{hidden: [8, 8]}}\n{line}\n")
    with pytest.raises(InputError, match=r"mine.yaml: seed has a list.* seed=0,1$"):
        plan(["mine.yaml"])


def test_a_grid_does_not_move_into_a_runs_directory():
    Path("run/checkpoints").mkdir(parents=True)
    Path(f"run/checkpoints/step-{0:016d}.safetensors").touch()
    Path("run/config.yaml").write_text("env: A-v1")
    with pytest.raises(InputError, match="run holds one run"):
        plan(["run/config.yaml", "seed=1,2"])
    assert plan(["run/config.yaml", "seed=1,2", "run_dir=g"]).directory == Path("g")
