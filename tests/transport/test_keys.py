import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from distrl.core.errors import InputError
from distrl.transport.keys import ActorKeys, LearnerKeys, generate, generate_actor, public_key

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "keys-1"


def fit(learners, actors):
    learner, actor = LearnerKeys.read(str(learners)), ActorKeys.read(str(actors))
    return public_key(learner.secret) == actor.learner and public_key(actor.secret) in learner.admitted()


def test_format_1_opens_and_its_pairs_are_those_of_rfc_7748():
    assert fit(FORMAT_1, FORMAT_1)
    assert ActorKeys.read(str(FORMAT_1)).learner.hex().startswith("8520f0098930a754")


def test_new_keys_fit_only_each_other_are_private_and_are_never_replaced():
    generate("a")
    generate("b")
    assert (fit("a", "a"), fit("a", "b")) == (True, False)
    assert {path.stat().st_mode & 0o077 for path in Path("a").glob("*.secret")} == {0}
    before = Path("a/learner.secret").read_text()
    with pytest.raises(InputError, match="never replaced"):
        generate("a")
    assert Path("a/learner.secret").read_text() == before


def test_a_further_actor_key_is_admitted_beside_the_first():
    generate("a")
    generate_actor("lab", "a")
    assert fit("a", "lab") and fit("a", "a")
    assert sorted(path.name for path in Path("lab").iterdir()) == ["actor.secret", "learner.public"]


def test_actor_keys_made_at_once_are_all_admitted():
    generate("a")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(generate_actor, map(str, range(24)), ["a"] * 24))
    assert len(LearnerKeys.read("a").admitted()) == 25


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n  {text.strip()}  # é".encode("cp1252"),
    ],
)
def test_keys_read_the_same_however_an_editor_saves_them(save):
    shutil.copytree(FORMAT_1, "keys")
    for path in Path("keys").iterdir():
        path.write_bytes(save(path.read_text()))
    assert fit("keys", "keys")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("learner.secret", lambda line: line[:-3], "line 1, is not a secret key"),
        ("learner.secret", lambda line: line.replace("-1:", "-2:"), "later format"),
        ("learner.secret", lambda line: f"{line}\n{line}", "holds 2 keys"),
        ("actors.public", lambda line: line, "line 1, is not a public key"),
        ("actors.public", lambda line: "", "lists no key"),
        ("actors.public", lambda line: "#" * (5 << 20), "larger than 4 MiB"),
    ],
)
def test_a_wrong_file_is_named_and_never_quoted(name, change, message):
    generate("keys")
    line = Path("keys/learner.secret").read_text().strip()
    Path("keys", name).write_text(change(line))
    with pytest.raises(InputError, match=f"{name}.*{message}") as error:
        LearnerKeys.read("keys")
    assert line[16:30] not in str(error.value)


def test_a_key_given_in_place_of_its_directory_is_not_quoted():
    generate("keys")
    with pytest.raises(InputError, match="keys is a key, but should be a directory"):
        LearnerKeys.read(Path("keys/learner.secret").read_text())
