"""The flags of `distrl ope` that take more than typer can check."""

from collections.abc import Sequence

from distrl.core.errors import InputError
from distrl.ope.estimators import ESTIMATORS


def dataset_and_estimators(words: Sequence[str], flagged: Sequence[str]) -> tuple[str, Sequence[str]]:
    """A flag takes one value, so the rest of `--estimator dm dr` arrive among the arguments."""
    others = [word for word in words if not (flagged and word.lower() in ESTIMATORS)] or [words[0]]
    if len(others) > 1:
        raise InputError(
            f"Both '{others[0]}' and '{others[1]}' stand where the dataset does. Give one, with --policy "
            f"before each policy, and estimators among {', '.join(ESTIMATORS)}."
        )
    names = [name for one in (*flagged, *words) if one is not others[0] for name in one.split(",")]
    return others[0], names or ESTIMATORS


def column_names(flags: Sequence[str]) -> dict[str, str]:
    pairs = [flag.partition("=") for flag in flags]
    for flag, (ours, _, theirs) in zip(flags, pairs, strict=True):
        if not (ours and theirs):
            raise InputError(f"--column is '{flag}', but should be our name and yours, such as reward=r.")
    return {ours.strip().lower(): theirs for ours, _, theirs in pairs}
