import json
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import TAXI

from distrl import InputError
from distrl.core.specs import ArraySpec
from distrl.datasets.chunks import ChunkSpec, Origin
from distrl.datasets.frames import MAGIC, find_frames, framed
from distrl.datasets.recording import RecordingWriter, read_recording
from distrl.envs.spaces import describe_env

FIXTURES = Path(__file__).parents[1] / "fixtures"
ORIGIN = Origin(env="__main__:Lake", env_args={}, code_digest="a")
NUMBER, PATH = ArraySpec((), "float64"), Path("logs")
SPEC = ChunkSpec(
    spaces=describe_env(gym.make("FrozenLake-v1")),
    columns={"obs": ((), "int64"), "action": ((1,), "float64"), "log_prob": NUMBER, "reward": NUMBER},
    action_connectors=[],
)


def episode(length, **fields):
    steps = {"obs": np.arange(length), "action": np.ones((length, 1)), "log_prob": np.zeros(length)}
    whole = {"final_obs": 0, "length": length, "seed": 0, "terminated": True, "id": 0, "start": 0}
    whole |= {"is_open": False} | fields
    chunk = steps | {"reward": np.ones(length)} | {name: np.array([one]) for name, one in whole.items()}
    return chunk | {"obs": chunk["obs"] + whole["start"], "final_obs": chunk["final_obs"][~chunk["is_open"]]}


def write(*lengths):
    """Returns the file's size after each episode."""
    file, sizes = RecordingWriter(PATH, SPEC, ORIGIN), []
    for length in lengths:
        file.append(episode(length))
        sizes.append(PATH.stat().st_size)
    file.close()
    return sizes


def lengths():
    return read_recording(PATH, lambda share: None).lengths.tolist()


@pytest.mark.parametrize(("version", "seed", "is_open"), [(1, 0, False), (2, 7, True)])
def test_each_format_opens_and_its_episodes_repeat_in_the_environment(version, seed, is_open):
    logs = read_recording(FIXTURES / f"episodes-format-{version}.distrl", lambda share: None)
    env = gym.make("Pendulum-v1")
    assert logs.lengths.tolist() == [10] * 3 and logs.is_cut.all() and (logs.log_prob < 0).all()
    assert logs.is_open.tolist() == [is_open] * 3
    for step in range(logs.steps):
        if logs.time[step] == 0:
            observation, _ = env.reset(seed=seed + int(logs.episode[step]))
        np.testing.assert_allclose(logs.obs["obs"][step], observation, atol=1e-5)
        observation, reward, *_ = env.step(logs.action[step].clip(-2, 2))
        assert reward == pytest.approx(logs.reward[step], abs=1e-4)


def test_format_1_is_added_to_and_from_then_on_knows_its_environment():
    PATH.write_bytes((FIXTURES / "episodes-format-1.distrl").read_bytes())
    with PATH.open("rb") as file:
        spec = ChunkSpec.model_validate_json(next(find_frames(file)).read(file))
    for _ in range(2):
        with closing(RecordingWriter(PATH, spec, ORIGIN)) as writer:
            writer.append(next(writer.chunks()))
    assert lengths() == [10] * 5
    with pytest.raises(InputError, match="not of '__main__:Pond'"):
        RecordingWriter(PATH, spec, ORIGIN.model_copy(update={"env": "__main__:Pond"}))


def test_a_class_that_has_moved_from_a_script_to_a_module_is_the_same_environment():
    assert not ORIGIN.difference(Origin(env="lakes:Lake", env_args={}, code_digest="b"))
    assert ORIGIN.difference(Origin(env="lakes:Pond", env_args={}, code_digest="b"))


def test_pieces_are_joined_and_an_episode_that_lost_one_is_open_from_there():
    pieces = [(7, 0, 2), (3, 0, 1), (5, 4, 1), (3, 2, 1), (7, 2, 3), (7, 0, 1), (3, 3, 1)]
    with closing(RecordingWriter(PATH, SPEC, ORIGIN)) as file:
        for number, start, length in pieces:
            ends = start + length >= 4
            file.append(episode(length, id=number, start=start, is_open=not ends, terminated=ends))
    logs = read_recording(PATH, lambda share: None)
    assert (logs.lengths.tolist(), logs.is_open.tolist()) == ([5, 1, 1], [False, True, True])
    assert logs.obs["obs"].tolist() == logs.time.tolist()


def test_an_episode_that_lost_its_first_piece_does_not_continue_an_earlier_one_with_its_id():
    with closing(RecordingWriter(PATH, SPEC, ORIGIN)) as file:
        file.append(episode(2, id=7))
        file.append(episode(3, id=7, start=2))
    assert lengths() == [2]


def test_a_file_cut_anywhere_keeps_its_whole_episodes_and_can_be_added_to(caplog):
    sizes, whole = write(1, 2), PATH.read_bytes()
    for cut in [*range(0, len(whole), 13), *sizes]:
        PATH.write_bytes(whole[:cut])
        kept = [length for length, size in zip((1, 2), sizes, strict=True) if size <= cut]
        caplog.clear()
        if kept:
            assert lengths() == kept and ("bytes are left out" in caplog.text) == (cut not in sizes)
        write(3)
        assert lengths() == [*kept, 3]


def test_zeros_that_a_power_cut_left_count_as_an_unfinished_end():
    write(1)
    PATH.write_bytes(PATH.read_bytes() + bytes(5000))
    write(2)
    assert lengths() == [1, 2]


def test_a_flipped_byte_is_never_read_as_data_or_passed_over_in_silence(caplog):
    sizes, whole = write(1, 2, 3), PATH.read_bytes()
    for place in range(sizes[0], sizes[1], 5):
        PATH.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        caplog.clear()
        assert lengths() == ([1] if place < sizes[0] + 16 else [1, 3])
        assert "damaged" in caplog.text


def test_nothing_is_written_to_another_file_a_damaged_one_or_one_in_use():
    size, _ = write(1, 2)
    whole = PATH.read_bytes()
    other = SPEC.model_copy(update={"spaces": describe_env(gym.make(TAXI))})
    for content, spec, message in (
        (b"notes", SPEC, "not a recording"),
        (whole[:size] + b"?" + whole[size + 1 :], SPEC, f"damaged at byte {size:,}"),
        (whole, other, "other spaces"),
    ):
        PATH.write_bytes(content)
        with pytest.raises(InputError, match=message):
            RecordingWriter(PATH, spec, ORIGIN)
        assert PATH.read_bytes() == content
    first = RecordingWriter(PATH, SPEC, ORIGIN)
    with pytest.raises(InputError, match="Another process is recording"):
        RecordingWriter(PATH, SPEC, ORIGIN)
    first.close()


def test_a_newer_format_asks_for_an_upgrade():
    PATH.write_bytes(MAGIC + framed(json.dumps({"format": 3}).encode()))
    with pytest.raises(InputError, match=r"recording format 3.*Upgrade"):
        lengths()


@pytest.mark.parametrize(
    "change", [{"length": np.array([3])}, {"obs": np.zeros(2)}, {"extra": np.zeros(2)}, {"seed": np.array(0)}]
)
def test_a_chunk_that_does_not_fit_is_refused(change):
    with pytest.raises(ValueError, match="recorded episodes"):
        SPEC.check(episode(2) | change)
