"""Off-policy evaluation: a policy's value, estimated from episodes that another policy logged."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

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
    checkpoint: Literal["latest", "best"] = "latest",
    batched: bool = False,
    action_space: Any = None,
    seed: int = 0,
) -> "OPEResult":
    """Estimate a policy's discounted return from another's logged episodes, as `distrl ope` does.

    `policy` is a run's directory, a loaded policy, or any callable from an observation to an action, to a
    discrete action's probabilities, or to a distribution. With `batched` it gets many observations at once.
    `action_space` is the Gymnasium space of its actions, for a table that leaves that in doubt. `gamma` is by
    default the run's, and 0.99 for a callable. `model` is "fqe", "regression", or an object with `estimate_q`
    and `estimate_v`. `columns` maps our names to a table's. The result has `summary`, and in `episodes` each
    episode's values.
    """
    from distrl.ope.api import Options, find_candidate, hear

    if not isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset is a {type(dataset).__name__}, but should be a path. Save it to a file.")
    options = Options(
        estimators, gamma, folds, greedy, model, columns or {}, skip_unfinished, batched, seed, action_space
    )
    is_path = isinstance(policy, str | os.PathLike)
    name = str(policy) if is_path else getattr(policy, "__name__", type(policy).__name__)
    (judgement,) = hear(os.fspath(dataset), {name: find_candidate(policy, checkpoint)}, options)
    for warning in judgement.summary["warnings"]:
        logging.getLogger(__name__).warning("%s", warning)
    return judgement
