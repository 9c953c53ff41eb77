"""The metrics of the learner and the actors. A key `metric/x` is that metric with the label value `x`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

MetricValues = dict[str, float | None]  # None: not known yet


class Metric(NamedTuple):
    meaning: str
    is_counter: bool = False
    label: str = ""


LEARNER_METRICS = {
    "env_steps": Metric("Environment steps trained on, over all actors.", True),
    "updates": Metric("Updates made: batches for PPO, gradient steps for the others.", True),
    "policy_version": Metric("Batches taken in; each makes a version of the policy."),
    "episodes": Metric("Episodes finished.", True),
    "run_seconds": Metric("Time spent on this run, over all of its starts.", True),
    "mean_return": Metric("Mean return of each environment's last episodes, about 100 in all."),
    "mean_return_by_policy": Metric(
        "Mean return of about the last 100 episodes of a policy's agents.", label="policy"
    ),
    "rating": Metric("The Elo rating against the pool of self-play. The first version has 0."),
    "pool_score": Metric("The share of the points won in recent games against the pool."),
    "pool_size": Metric("Past versions in the pool."),
    "mean_episode_length": Metric("Mean length of the episodes that the mean return is of."),
    "success_rate": Metric("The share of recent episodes whose last info reports a success."),
    "eval_success_rate": Metric("The share of the last evaluation's episodes that were a success."),
    "eval_return": Metric("The noise-free policy's mean return in the last evaluation."),
    "eval_capped_return": Metric("In its place, the mean up to where episodes were cut.", label="steps"),
    "eval_games": Metric("Wins, draws and losses in the last evaluation of a game.", label="outcome"),
    "eval_score": Metric("The share of the points in those games, with half of one for a draw."),
    "eval_score_low": Metric("The lower end of that score's 95% interval."),
    "eval_score_high": Metric("The upper end of that score's 95% interval."),
    "eval_version": Metric("The policy version of the last evaluation."),
    "recorded_episodes": Metric("Episodes recorded since the learner started.", True),
    "ope_value": Metric("A checkpoint's value as estimated from logged episodes.", label="estimator"),
    "ope_value_low": Metric("The lower end of that value's 95% interval.", label="estimator"),
    "ope_value_high": Metric("The upper end of that value's 95% interval.", label="estimator"),
    "ope_env_steps": Metric("The steps that the estimated checkpoint was trained on."),
    "ope_behavior_value": Metric("The logged episodes' own mean discounted return."),
    "ope_effective_episodes": Metric("The effective sample size of the logs for that checkpoint."),
    "ope_unsupported_share": Metric("The share of that checkpoint's actions that the logs lack."),
    "ope_converged": Metric("1 if that checkpoint's Q model has converged."),
    "steps_per_second": Metric("Environment steps per second since the last row of metrics."),
    "policy_lag": Metric("Mean age of the last batch's fragments, in policy versions."),
    "max_lag": Metric("The oldest that a fragment may be, in an on-policy run."),
    "queue_depth": Metric("Fragments that wait for an update."),
    "actors_connected": Metric("Actors connected now."),
    "actors_wanted": Metric("The config's `actors`."),
    "actor_resident": Metric("1 when the only actor runs in the learner's process."),
    "actors_overdue": Metric("Connected actors that are no longer waited for."),
    "actors_lost": Metric("Actors that have left before the end, for any reason.", True),
    "actor_restarts": Metric("Local actors that have been replaced.", True),
    "actor_failures": Metric("Actors that ended on an error in their environment.", True),
    "received_steps": Metric("Environment steps received since the learner started.", True),
    "trained_steps": Metric("Steps received and trained on.", True),
    "queued_steps": Metric("Steps received that wait for an update."),
    "discarded_steps": Metric("Steps received and not trained on.", True, "reason"),
    "refused_messages": Metric("Messages that broke the protocol.", True),
    "refused_connections": Metric("Connections refused for their keys.", True),
    "transit_seconds": Metric("Time that credits, parameters and fragments were on the way, at least.", True),
    "target_steps": Metric("The config's `steps`."),
    "run_finished": Metric("1 once the run has finished and is saved."),
    "checkpoint_age_seconds": Metric("The age of the oldest update that is not saved."),
    "checkpoint_interval_seconds": Metric("The config's `checkpoint_seconds`."),
    "checkpoint_failures": Metric("Saves that failed, wholly or in part.", True),
    "learner_rank": Metric("This learner's number among several."),
    "learner_ranks": Metric("How many learners make each update."),
    "received_bytes": Metric("Bytes received from actors.", True),
    "sent_bytes": Metric("Bytes sent to actors.", True),
    "phase_seconds": Metric("The learner's time, by phase.", True, "phase"),
    "fleet_phase_seconds": Metric("All actors' time, by phase.", True, "phase"),
    "signal_reward": Metric(
        "Mean per step of a reward signal in the last batch, after the connectors.", label="signal"
    ),
    "env_info": Metric(
        "Mean of a number in the environment's info, over the last row's steps.", label="name"
    ),
    "env_final_info": Metric("Mean of a number in the info of an episode's last step.", label="name"),
    "env_calls": Metric("How many calls of `run.call` the environments have had."),
}

ACTOR_PHASES = ("policy", "env", "send", "wait", "evaluate")

ACTOR_METRICS = {
    "actor_env_steps": Metric("Environment steps taken by this actor.", True),
    "actor_episodes": Metric("Episodes finished by this actor.", True),
    "actor_mean_return": Metric("Mean return of the last episodes of this actor's environments."),
    "actor_policy_version": Metric("The policy version that this actor uses."),
    "actor_connected": Metric("1 while this actor has a learner."),
    "actor_received_bytes": Metric("Bytes received from the learner.", True),
    "actor_sent_bytes": Metric("Bytes sent to the learner.", True),
    "actor_phase_seconds": Metric("This actor's time, by phase.", True, "phase"),
}

_UNLISTED = ("format", "resident_memory_bytes")  # a row's version, and the exporter's own gauge


def algorithm_metrics(meanings: Mapping[str, str]) -> dict[str, Metric]:
    """An algorithm's gauges. One that has a label is declared as `metric/label`."""
    parts = {tuple(key.partition("/")[::2]): meaning for key, meaning in meanings.items()}
    return {name: Metric(meaning, label=label) for (name, label), meaning in parts.items()}


def is_available_name(key: str) -> bool:
    """Whether an algorithm may declare it: Prometheus takes the name, and the runtime does not use it."""
    name = key.partition("/")[0]
    is_taken = name.removesuffix("_total") in (*LEARNER_METRICS, *ACTOR_METRICS, *_UNLISTED)
    return not is_taken and bool(re.fullmatch(r"[a-z][a-z0-9_]{0,63}(/[a-z][a-z0-9_]{0,63})?", key))


def labelled(metric: str, values: dict[str, float]) -> MetricValues:
    return {f"{metric}/{label}": value for label, value in values.items()}
