"""Models that are fitted to the logs: the target's Q values, and in `behavior` the behaviour policy.

Q models are cross-fitted, so that none predicts an episode that it was fitted to.
"""

from typing import Any

from distrl.core.consent import give_consent
from distrl.core.errors import InputError, blame
from distrl.core.imports import import_class
from distrl.ope.models.custom import fit_custom
from distrl.ope.models.tabular import fit_table
from distrl.ope.problem import Problem, QValues


def find_model(model: Any) -> Any:
    """Checks the user's choice, and returns a built-in model's name or an instance of the user's own."""
    if isinstance(model, str) and model in ("fqe", "regression"):
        return model
    if isinstance(model, str) and ":" in model:
        give_consent(model)
        model_class = import_class(model, "model", object, "object")
        with blame("model", model):
            model = model_class()
    has_methods = all(callable(getattr(model, name, None)) for name in ("estimate_q", "estimate_v"))
    if isinstance(model, type) or not has_methods:
        raise InputError(
            f"model is {model!r:.80}, but should be fqe, regression, or an object with estimate_q(steps) and "
            "estimate_v(steps)."
        )
    return model


def fit_q_model(problem: Problem, model: Any) -> QValues:
    """`model` comes from `find_model`. torch is imported only for one that needs it."""
    if not isinstance(model, str):
        return fit_custom(problem, model)
    if model == "fqe" and (table := fit_table(problem)):
        return table
    from distrl.ope.models.fqe import fit_fqe
    from distrl.ope.models.networks import one_thread
    from distrl.ope.models.regression import fit_regression

    with one_thread():
        return fit_fqe(problem) if model == "fqe" else fit_regression(problem)
