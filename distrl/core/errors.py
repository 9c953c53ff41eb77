"""The errors that are reported to a user as a message, without a traceback through distrl."""

import difflib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]


class DistrlError(Exception):
    """The base class of the errors that distrl raises on purpose.

    The message is written for the user. The command line prints it without a traceback.

    Attributes:
        exit_status: The status with which a command exits after this error.
    """

    exit_status = 1


class InputError(DistrlError):
    """A config, file or argument cannot be used.

    The message names the file or key, and says what to change. A command exits with status 2. Your own
    algorithm or connector can raise it to refuse a config.
    """

    exit_status = 2


class RunError(DistrlError):
    """A run started and could not go on, for example because its environment raised an exception.

    If the failure was in your code, the message includes your part of the traceback. A command exits with
    status 1.
    """


class ProtocolError(DistrlError):
    """A peer sent a message that breaks the protocol."""


def error_fields(error: DistrlError) -> dict[str, Any]:
    """The form in which a child process reports an error to its parent, as JSON."""
    return {"error": str(error), "is_input": isinstance(error, InputError)}


def error_from(fields: Mapping[str, Any]) -> DistrlError:
    """The inverse of `error_fields`. Any error but an `InputError` becomes a `RunError`."""
    return (InputError if fields["is_input"] else RunError)(fields["error"])


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def _users_traceback(error: BaseException) -> str:
    """Format an exception with only the frames outside distrl."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename != "<string>"
        and not Path(frame.filename).is_relative_to(_PACKAGE)
        and Path(frame.filename).name != "contextlib.py"
    ]
    if not report.stack:  # one of our checks raised it, and its message is enough
        return str(error)
    return "\n" + "".join(report.format()).rstrip()


@contextmanager
def blame(kind: str, name: str) -> Iterator[None]:
    """Report an exception in the user's code as a `RunError` that names the code."""
    try:
        yield
    except DistrlError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"The {kind} '{name}' failed: {_users_traceback(error)}") from error


def blame_environment(name: str) -> AbstractContextManager[None]:
    return blame("environment", name)
