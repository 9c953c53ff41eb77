"""CURVE keys, and the directory of text files that holds them. No message here quotes a file's content."""

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from distrl.core.errors import InputError
from distrl.core.files import read_limited
from distrl.core.printing import printable
from distrl.core.processes import inherited

LEARNER_SECRET, ADMITTED = "learner.secret", "actors.public"
ACTOR_SECRET, LEARNER_PUBLIC = "actor.secret", "learner.public"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 << 20
_KEY_BYTES = 32

# A directory, `ThrowawayKeys.for_actors`, or in a `Child` the handle of a pipe that holds those.
KeySource = str | bytes | int

_LINE = re.compile(r"distrl-(?P<kind>secret|public)-(?P<version>\d{1,4}):(?P<key>[A-Za-z0-9+/]{43}=)(\s.*)?")


@dataclass(frozen=True)
class LearnerKeys:
    secret: bytes = field(repr=False)
    admitted_file: Path

    @staticmethod
    def read(directory: str) -> "LearnerKeys":
        path = _directory(directory)
        keys = LearnerKeys(_read_one(path / LEARNER_SECRET, "secret"), path / ADMITTED)
        if not keys.admitted():
            raise InputError(f"{keys.admitted_file} lists no key. Add one with `distrl keygen --actor-of`.")
        return keys

    @property
    def list_name(self) -> str:
        return str(self.admitted_file)

    def admitted(self) -> frozenset[bytes]:
        return frozenset(_read(self.admitted_file, "public"))


class ThrowawayKeys:
    """For one start of a learner and its own actors. They are never in a file or on a command line."""

    list_name = "the private socket"

    def __init__(self) -> None:
        self.secret, self._actors_secret = _new_secret(), _new_secret()
        self.for_actors = self._actors_secret + public_key(self.secret)

    def admitted(self) -> frozenset[bytes]:
        return frozenset([public_key(self._actors_secret)])


@dataclass(frozen=True)
class ActorKeys:
    secret: bytes = field(repr=False)
    learner: bytes
    directory: Path | None  # throwaway keys have none

    @staticmethod
    def read(source: KeySource) -> "ActorKeys":
        if isinstance(source, int):
            with open(inherited(source), "rb") as pipe:
                source = pipe.read(2 * _KEY_BYTES)
        if isinstance(source, bytes):
            return ActorKeys(source[:_KEY_BYTES], source[_KEY_BYTES:], None)
        path = _directory(source)
        return ActorKeys(
            _read_one(path / ACTOR_SECRET, "secret"), _read_one(path / LEARNER_PUBLIC, "public"), path
        )


def public_key(secret: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret)))


def key_line(kind: str, key: bytes) -> str:
    return f"distrl-{kind}-{FORMAT_VERSION}:{base64.b64encode(key).decode()}"


def generate(directory: str) -> None:
    """A learner's keys, and one that all its actors can share."""
    learner, actor = _new_secret(), _new_secret()
    files = {LEARNER_SECRET: key_line("secret", learner), ADMITTED: key_line("public", public_key(actor))}
    _write_new(directory, files | _actor_files(actor, public_key(learner)))


def generate_actor(directory: str, learners_directory: str) -> None:
    """One more key for actors, which the learner then admits."""
    import filelock  # slow to import, and actors do without

    learners, actor = _directory(learners_directory), _new_secret()
    learner = public_key(_read_one(learners / LEARNER_SECRET, "secret"))
    _text(learners / ADMITTED)  # no key is made for a list that cannot be read
    _write_new(directory, _actor_files(actor, learner))
    line = f"{key_line('public', public_key(actor))} {printable(Path(directory).resolve().name)}"
    unfinished = learners / f".{ADMITTED}.part"  # a running learner must never read half a list
    try:
        with filelock.FileLock(learners / ".lock"):
            lines = [*_text(learners / ADMITTED).splitlines(), line, ""]
            unfinished.write_text("\n".join(lines), encoding="utf-8")
            unfinished.replace(learners / ADMITTED)
    except OSError as error:
        raise InputError(
            f"Cannot write {learners / ADMITTED}: {error.strerror}. Add this line to it: {line}"
        ) from None


def _new_secret() -> bytes:
    return z85.decode(zmq.curve_keypair()[1])


def _actor_files(secret: bytes, learner: bytes) -> dict[str, str]:
    return {ACTOR_SECRET: key_line("secret", secret), LEARNER_PUBLIC: key_line("public", learner)}


def _write_new(text: str, lines: dict[str, str]) -> None:
    if not text:
        raise InputError("DIR is empty. Name a directory for the keys.")
    directory = Path(os.path.expanduser(text))
    if present := [name for name in lines if os.path.lexists(directory / name)]:
        raise InputError(f"{directory / present[0]} exists, and keys are never replaced. Choose another DIR.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, line in lines.items():
            mode = 0o600 if name in (LEARNER_SECRET, ACTOR_SECRET) else 0o644
            with open(os.open(directory / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(f"{line}\n")
    except OSError as error:
        raise InputError(f"Cannot write keys to {directory}: {error.strerror}. Choose another DIR.") from None


def _directory(text: str) -> Path:
    if "distrl-secret-" in text or not os.path.isdir(path := Path(os.path.expanduser(text))):
        shown = "a key" if "distrl-secret-" in text else f"'{text}'"
        raise InputError(f"keys is {shown}, but should be a directory that `distrl keygen` wrote.")
    return path.absolute()


def _read_one(path: Path, kind: str) -> bytes:
    if len(keys := _read(path, kind)) != 1:
        raise InputError(f"{path} holds {len(keys)} keys, but should hold one. Copy it again.")
    return keys[0]


def _read(path: Path, kind: str) -> list[bytes]:
    keys = []
    for number, line in enumerate(map(str.strip, _text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if match and int(match["version"]) > FORMAT_VERSION:
            raise InputError(f"{path}, line {number}, is a key of a later format. Upgrade distrl.")
        if not match or match["kind"] != kind:
            raise InputError(
                f"{path}, line {number}, is not a {kind} key. Copy it again from what `distrl keygen` wrote."
            )
        keys.append(base64.b64decode(match["key"]))
    return keys


def _text(path: Path) -> str:
    hint = "`distrl keygen` writes that file."
    data = read_limited(path, MAX_FILE_BYTES, name=str(path), kind="a file of keys", if_unreadable=hint)
    return data.decode(json.detect_encoding(data), errors="replace")
