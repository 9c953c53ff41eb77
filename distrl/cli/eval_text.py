"""What `distrl eval` prints."""

import dataclasses
from typing import Any

from distrl.checkpoint.file import Checkpoint
from distrl.core.printing import significant
from distrl.evaluation.episodes import Evaluation

_SEATS = ("first", "second")


def as_fields(result: Evaluation) -> dict[str, Any]:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    del fields["match"]
    if fields.pop("is_cut"):
        fields |= {"mean_return": None, "std_return": None}
        fields |= {"mean_capped_return": result.mean_return, "std_capped_return": result.std_return}
    if (match := result.match) is None:
        return fields
    tally, seats = match.tally(), {name: match.tally(seat)._asdict() for seat, name in enumerate(_SEATS)}
    return fields | tally._asdict() | {"score": tally.score, "interval": tally.interval, **seats}


def as_text(result: Evaluation, stored: Checkpoint, opponent: str) -> str:
    played = f"{stored.config.env}, with the policy of step {stored.progress.env_steps:,}"
    if result.match is None:
        mean, std = significant(result.mean_return), significant(result.std_return, like=result.mean_return)
        if result.is_cut:
            return (
                f"No whole return: {result.capped_episodes} of {result.episodes} episodes of {played}, had "
                f"not ended after {result.max_steps:,} steps. The mean up to there is {mean} (std {std}). "
                "--max-steps chooses the length."
            )
        return f"Mean return {mean} (std {std}) over {result.episodes} episodes of {played}."
    tally = result.match.tally()
    low, high = tally.interval
    return "\n".join(
        [
            f"Against {opponent}: {tally} in {tally.games} games of {played}.",
            *(f"Moving {name}: {result.match.tally(seat)}." for seat, name in enumerate(_SEATS)),
            f"Score {tally.score:.3f} (95% interval {low:.3f} to {high:.3f}), counting a draw as half a win.",
        ]
    )
