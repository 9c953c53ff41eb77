"""A `record` path that lies in the run's directory, and so goes wherever that does."""

import os
from pathlib import Path
from typing import Any


def carried(record: Any, run_dir: Any, new_run_dir: Any) -> Any:
    """The same place in `new_run_dir`. Any other value is returned as it is, also an invalid one."""
    if all(isinstance(one, str) and "\0" not in one for one in (record, run_dir, new_run_dir)):
        for absolute in (os.path.abspath, os.path.realpath):
            path, home = (Path(absolute(os.path.expanduser(one))) for one in (record, run_dir))
            if home in path.parents:
                return os.path.join(new_run_dir, path.relative_to(home))
    return record
