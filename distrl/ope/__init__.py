"""Off-policy evaluation (OPE): a target policy's value, estimated from a behaviour policy's logged episodes.

`api` reads the logs and runs the target policy on them, which gives a `Target`. `estimation` shows the rest
of the pipeline: a Q model, the estimators, the support diagnostics and the intervals.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.errors import InputError

# The rest is imported on use, because `import distrl` loads this module.
if TYPE_CHECKING:
    from distrl.agent.policy import Policy
    from distrl.ope.estimation import OPEResult


def ope(
    dataset: str | os.PathLike[str],
    policy: "str | os.PathLike[str] | Policy | Callable[[Any], Any]",
    *,
    estimators: Sequence[str] = ("dm", "is", "wis", "dr", "wdr"),
    gamma: float | None = None,
    folds: int = 5,
    greedy: bool = False,
    model: Any = "fqe",
    columns: Mapping[str, str] | None = None,
    skip_unfinished: bool = False,
    checkpoint: str | int | os.PathLike[str] = "latest",
    batched: bool = False,
    action_space: Any = None,
    seed: int = 0,
) -> "OPEResult":
    """Estimate a policy's discounted return from episodes that another policy logged, as `distrl ope` does.

    Args:
        dataset: A recording or a run that has one, a table (CSV, Parquet, JSON lines), or a Minari dataset.
        policy: The target policy: a run's directory, a checkpoint file, a loaded policy, or a callable that
            maps an observation to an action, to each discrete action's probability, or to a distribution.
        estimators: Any of `dm` (direct method), `is` and `wis` (ordinary and weighted importance sampling),
            and `dr` and `wdr` (doubly robust and its weighted form).
        gamma: The discount. By default it is the run's, or 0.99 for a callable.
        folds: The number of folds for cross-fitting the Q model, from 2 to 32.
        greedy: Whether to estimate the value of the policy without its exploration noise.
        model: The Q model: `"fqe"`, `"regression"`, or an object with `estimate_q` and `estimate_v`.
        columns: A table's own names for its columns, such as `{"reward": "r"}`.
        skip_unfinished: Whether to leave out episodes that have no end.
        checkpoint: Which checkpoint of a run's directory to use, as for `load_policy`.
        batched: Whether a callable takes many observations at once, which is much faster.
        action_space: The Gymnasium space of a callable's actions, if a table leaves it in doubt.
        seed: The seed of the folds, the fit and the bootstrap.

    Returns:
        The estimates. One that the logs cannot support is `None`, and a warning says why.

    Raises:
        InputError: An option or the dataset is invalid, or the logs do not fit the policy.
        RunError: Your policy or Q model raised an exception.

    Example:
        ```python
        result = distrl.ope("runs/logs.distrl", "runs/new", estimators=["dm", "dr"])
        print(result.summary["dr"]["v_target"], result.summary["dr"]["interval"])
        ```
    """
    from distrl.ope.api import OPEOptions, estimate_policies

    if not isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset is a {type(dataset).__name__}, but should be a path. Save it to a file.")
    options = OPEOptions(
        estimators, gamma, folds, greedy, model, columns or {}, skip_unfinished, seed, batched, action_space
    )
    is_path = isinstance(policy, str | os.PathLike)
    name = str(policy) if is_path else getattr(policy, "__name__", type(policy).__name__)
    (result,) = estimate_policies(os.fspath(dataset), {name: policy}, options, checkpoint)
    for warning in result.summary["warnings"]:
        logging.getLogger(__name__).warning("%s", warning)
    return result
