"""The user's function that sees each row of metrics, and can stop the run."""

import inspect
import json
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.telemetry.catalog import Figures
from distrl.telemetry.logs import ROW_FORMAT

log = logging.getLogger(__name__)


class Callback:
    """A `RowLog`. What the function raises waits in `error` until the run is saved."""

    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        if not _takes_a_row(function):
            raise InputError(
                "callback should be a plain function of one argument, the row of metrics, such as "
                "callback=lambda row: row['env_steps'] > 10_000. Returning True stops the run."
            )
        self._function = function
        self.wants_stop = False
        self.error: BaseException | None = None

    def write(self, row: Figures) -> None:
        if self.error is not None:
            return
        try:
            answer = self._function(json.loads(json.dumps({"format": ROW_FORMAT, **row})))
        except (Exception, SystemExit) as error:
            self.error, self.wants_stop = error, True
            return
        # Not just anything true: `lambda row: file.write(...)` returns a count.
        if isinstance(answer, bool | np.bool_) and answer and not self.wants_stop:
            log.info("The callback returned True, which stops the run.")
            self.wants_stop = True

    def close(self) -> None:
        pass


def _takes_a_row(function: Any) -> bool:
    if not callable(function) or inspect.iscoroutinefunction(function):
        return False
    try:
        inspect.signature(function).bind({})
    except ValueError:  # some built-ins have no signature
        return True
    except TypeError:
        return False
    return True
