import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space
from minari.data_collector import EpisodeBuffer

from distrl.core.errors import InputError
from distrl.datasets import guards
from distrl.datasets.minari import is_minari, read_minari
from distrl.envs.spaces import describe

ID = "tests/walk-v0"
DATA = Path("datasets", ID, "data")
VECTOR, CHOICE = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2)
every_format = pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def episode(steps, end="terminations", spaces=(VECTOR, CHOICE), **fields):
    observations, actions = batch_space(spaces[0], steps + 1), batch_space(spaces[1], steps)
    observations.seed(steps)
    actions.seed(steps)
    flags = {
        name: (np.arange(steps) == steps - 1) & (name == end) for name in ("terminations", "truncations")
    }
    made = EpisodeBuffer(
        observations=observations.sample(), actions=actions.sample(), rewards=np.arange(steps) / 2, **flags
    )
    return replace(made, **fields)


def save(episodes, data_format="hdf5", spaces=(VECTOR, CHOICE), **options):
    with warnings.catch_warnings(action="ignore"):  # about authors and links
        return minari.create_dataset_from_buffers(
            ID,
            episodes,
            observation_space=spaces[0],
            action_space=spaces[1],
            data_format=data_format,
            **options,
        )


def read(name=ID, skip=False, advance=lambda share: None, **columns):
    return read_minari(name, columns, skip, advance)


def edit_metadata(**changes):
    found = json.loads((DATA / "metadata.json").read_text()) | changes
    (DATA / "metadata.json").write_text(json.dumps({k: v for k, v in found.items() if v is not None}))


@every_format
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_large_numbers_keep_their_last_digits(data_format, dtype):
    spaces, counts = (
        (gym.spaces.Box(0, 10**8, (1,), dtype), CHOICE),
        40_000_000 + np.arange(5, dtype=dtype)[:, None],
    )
    save([episode(4, spaces=spaces, observations=counts)], data_format, spaces)
    assert read().obs["obs"].tolist() == counts[:-1].tolist()


@every_format
def test_a_dataset_reads_as_minari_itself_loads_it(data_format):
    loaded = list(save([episode(4), episode(1, "truncations")], data_format))
    shares = []
    episodes = read(advance=shares.append)
    assert episodes.spaces == describe(VECTOR, CHOICE)
    assert (episodes.ids, episodes.lengths.tolist(), episodes.is_cut.tolist()) == (
        [0, 1],
        [4, 1],
        [False, True],
    )
    assert np.array_equal(episodes.obs["obs"], np.concatenate([one.observations[:-1] for one in loaded]))
    assert np.array_equal(episodes.action[:, 0], np.concatenate([one.actions for one in loaded]))
    assert np.array_equal(episodes.reward, np.concatenate([one.rewards for one in loaded]))
    assert (episodes.log_prob, episodes.mask, shares) == (None, None, [0.5, 1])


@every_format
def test_nested_spaces_keep_their_environments_order(data_format):
    inner = gym.spaces.Tuple([gym.spaces.Discrete(3, start=-1), gym.spaces.Box(0, 9, (2, 2), np.uint8)])
    spaces = (
        gym.spaces.Dict([("z", VECTOR), ("a", inner)]),
        gym.spaces.Dict([("turn", gym.spaces.Tuple([CHOICE, VECTOR])), ("fire", gym.spaces.MultiBinary(2))]),
    )
    made = episode(3, spaces=spaces)
    save([made], data_format, spaces)
    episodes = read()
    assert episodes.spaces == describe(*spaces)
    assert list(episodes.obs) == ["obs/z", "obs/a/0", "obs/a/1"]
    assert [part.dtype for part in episodes.obs.values()] == [np.float32, np.int64, np.uint8]
    for found, given in zip(
        episodes.obs.values(), [made.observations["z"], *made.observations["a"]], strict=True
    ):
        assert np.array_equal(found, given[:-1])
    assert np.array_equal(episodes.action, np.column_stack([*made.actions["turn"], made.actions["fire"]]))


@every_format
def test_a_mask_belongs_to_its_observation_and_a_probability_to_the_step_before(data_format):
    masks = np.array([[1, 0], [0, 1], [1, 1]], np.int8)
    save([episode(2, infos={"action_prob": [np.nan, 0.5, 0.25], "action_mask": masks})], data_format)
    episodes = read()
    assert episodes.log_prob.tolist() == np.log([0.5, 0.25]).tolist()
    assert episodes.mask.tolist() == [[True, False], [False, True]]


def test_infos_without_a_row_from_reset_belong_to_their_steps():
    save([episode(2, infos={"action_prob": np.array([0.5, 0.25]), "action_mask": np.eye(2)})])
    episodes = read()
    assert episodes.log_prob.tolist() == np.log([0.5, 0.25]).tolist()
    assert episodes.mask.tolist() == [[True, False], [False, True]]


@every_format
def test_another_info_can_hold_the_probability(data_format):
    save([episode(1, infos={"policy": {"p": np.array([1, 0.5])}, "action_mask": np.eye(2)})], data_format)
    episodes = read(action_prob="policy/p", action_mask="none")
    assert (episodes.log_prob.tolist(), episodes.mask) == ([np.log(0.5)], None)
    with pytest.raises(InputError, match="episode '0': its infos have no 'q'"):
        read(action_prob="q")
    with pytest.raises(InputError, match="--column reward is for tables"):
        read(reward="r")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("is_jpeg", [True, False])
def test_images_are_decoded_and_their_loss_is_warned_of(data_format, is_jpeg, caplog):
    spaces = (gym.spaces.Box(0, 255, (32, 40, 3), np.uint8), CHOICE)
    frames = np.stack([np.full(spaces[0].shape, level, np.uint8) for level in (10, 100, 200)])
    frames[0, :, 16:] = 50
    save([episode(2, observations=frames)], data_format, spaces, jpeg_encoding=is_jpeg)
    assert np.abs(read().obs["obs"].astype(int) - frames[:2]).max() <= 2 * is_jpeg
    assert ("JPEG" in caplog.text) == is_jpeg


def test_an_episode_longer_than_an_arrow_batch_stays_whole():
    save([episode(40_000), episode(2)], "arrow")
    episodes = read()
    assert episodes.lengths.tolist() == [40_000, 2]
    assert np.array_equal(episodes.reward[:40_000], np.arange(40_000) / 2)


def test_a_dataset_is_found_by_its_id_or_by_any_of_its_paths():
    save([episode(2)])
    for name in (ID, DATA.parent, DATA, DATA / "main_data.hdf5"):
        assert is_minari(str(name))
        assert read(str(name)).steps == 2
    Path("log.csv").touch()
    assert not any(map(is_minari, ["log.csv", ".", "tests", "tests/other-v0", "x" * 5000]))
    with pytest.raises(InputError, match="no such Minari dataset"):
        read("tests/other-v0")


def test_code_that_the_metadata_names_is_never_imported(tmp_path, monkeypatch):
    save([episode(2)])
    Path("named_env.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    edit_metadata(env_spec=gym.envs.registration.EnvSpec("Named-v0", "named_env:Env").to_json())
    assert read().steps == 2
    edit_metadata(action_space=None)
    with pytest.raises(InputError, match="does not give both spaces"):
        read()
    assert not Path("imported").exists()


@pytest.mark.parametrize("way", ["external link", "soft link", "hard link", "external storage", "virtual"])
def test_hdf5_links_and_arrays_in_other_files_are_refused(way):
    save([episode(2)])
    other, name = str(Path("other.hdf5").absolute()), "episode_0/rewards"
    with h5py.File(other, "w") as file:
        file["numbers"] = np.ones(2)
    with h5py.File(DATA / "main_data.hdf5", "r+") as file:
        del file[name]
        if way == "external storage":
            file.create_dataset(name, (2,), "u1", external=[(other, 0, 2)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((2,), "f8")
            layout[:] = h5py.VirtualSource(other, "numbers", (2,))
            file.create_virtual_dataset(name, layout)
        else:
            file[name] = {
                "external link": h5py.ExternalLink(other, "numbers"),
                "soft link": h5py.SoftLink("/episode_0/actions"),
                "hard link": file["episode_0/actions"],
            }[way]
    with pytest.raises(InputError, match="has HDF5 links" if "link" in way else "arrays from other files"):
        read()


def test_unfinished_episodes_count_as_open_and_can_be_skipped(caplog):
    save([episode(2), episode(3, end=None), episode(4)])
    assert read().is_open.tolist() == [False, True, False] and read().is_cut[1]
    episodes = read(skip=True)
    assert (episodes.ids, episodes.lengths.tolist(), episodes.steps) == ([0, 2], [2, 4], 6)
    assert "episode '1'" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rewards": np.array([0, np.nan])}, "reward is NaN or infinite at episode '1', step 1"),
        ({"observations": np.full((3, 3), np.inf)}, "obs is NaN or infinite at episode '1', step 0"),
        ({"observations": np.zeros((3, 4))}, r"episode '1': observations is float64\[3, 4\]"),
        ({"terminations": np.ones(2, bool)}, "after its end at episode '1', step 0"),
        ({"infos": {"action_prob": np.array([1, 1, 0])}}, "above 0 at episode '1', step 1"),
        ({"infos": {"action_prob": ["a", "b", "c"]}}, "episode '1': infos/action_prob is object"),
        ({"infos": None}, "episode '1': its infos and the first episode's differ"),
    ],
)
def test_a_bad_episode_is_refused_with_its_location(fields, message):
    good = episode(2, infos={"action_prob": np.ones(3)})
    save([good, replace(good, **fields)])
    with pytest.raises(InputError, match=f"{ID}: .*{message}"):
        read()


@pytest.mark.parametrize(
    ("data_format", "file"),
    [("hdf5", "main_data.hdf5"), ("arrow", "0/part-0.arrow"), ("hdf5", "metadata.json")],
)
def test_a_file_that_was_cut_short_is_refused(data_format, file):
    save([episode(2)], data_format)
    (DATA / file).write_bytes((DATA / file).read_bytes()[:100])
    with pytest.raises(InputError, match="not a whole Minari dataset"):
        read()


def test_the_limits_hold_whatever_the_metadata_says(monkeypatch):
    save([episode(5)])
    edit_metadata(total_steps=1)
    monkeypatch.setattr(guards, "MAX_STEPS", 4)
    with pytest.raises(InputError, match="over the limit"):
        read()


@pytest.mark.parametrize("module", ["minari.serialization", "h5py"])
def test_a_missing_extra_names_its_install_command(module, monkeypatch):
    save([episode(2)])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install 'minari\[hdf5,arrow\]'"):
        read()


def test_a_huge_hdf5_array_is_refused_only_if_it_is_used():
    save([episode(2, infos={"action_prob": np.ones(3)})])
    with h5py.File(DATA / "main_data.hdf5", "r+") as file:
        file.create_dataset("episode_0/infos/huge", (1 << 30,), "u1", chunks=True)  # no chunk is written
        file.create_group("episode_0/infos/nested")
    assert read().steps == 2
    with pytest.raises(InputError, match="would expand to"):
        read(action_prob="huge")
    with pytest.raises(InputError, match="its infos have no 'nested'"):
        read(action_prob="nested")


@every_format
def test_a_text_key_of_the_observation_is_left_out(data_format):
    spaces = gym.spaces.Dict(mission=gym.spaces.Text(5), place=VECTOR), CHOICE
    places = np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)
    save([episode(2, observations={"mission": ["go"] * 3, "place": places})], data_format, spaces)
    np.testing.assert_equal(read().obs, {"obs/place": places[:-1]})
