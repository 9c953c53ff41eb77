"""What a learner in a child process is given to start with."""

import pickle
import time
from contextlib import suppress
from typing import NamedTuple

from distrl.agent.code_digest import ScriptFacts
from distrl.config.sources import UserConfig
from distrl.core.consent import CODE_NAME, has_consent, texts_in
from distrl.core.errors import InputError
from distrl.core.script_code import PickledCode, find_script_code, is_script_name


class LearnerJob(NamedTuple):
    """What the learner process needs of its parent, which pickles it."""

    given: UserConfig
    code: list[PickledCode]  # of the script or notebook
    facts: ScriptFacts
    allowed_names: list[str]  # of other code, for which the user has given consent
    began_at: float  # on the wall clock
    is_followed: bool  # by `distrl.train`, whose reply to each row the learner waits for

    @staticmethod
    def pickled(
        given: UserConfig, env: PickledCode | None, started: float, is_followed: bool = False
    ) -> bytes:
        import cloudpickle  # type: ignore[import-untyped]

        code = [env] if env else []
        for name in filter(is_script_name, texts_in(given.keys | {"env": None})):
            with suppress(InputError):  # the learner refuses it, and knows what kind of code it is
                code += filter(None, [find_script_code(name, "code")])
        allowed = list(filter(has_consent, filter(CODE_NAME.fullmatch, texts_in(given.keys))))
        began_at = time.time() - (time.monotonic() - started)
        job = LearnerJob(given, code, ScriptFacts.of(code), allowed, began_at, is_followed)
        try:
            return bytes(cloudpickle.dumps(job))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"A config holds only plain data, and this one does not: {error}.") from None
