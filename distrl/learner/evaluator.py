"""Decides when a run evaluates its policy: at intervals, to confirm `stop_return`, and at its end."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

import numpy as np

from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import MIN_CONFIRMING_EPISODES, EvaluatedReturn, Progress, reaches
from distrl.checkpoint.saver import Saver
from distrl.config.schema import Config
from distrl.core.episode_stats import MatchResult
from distrl.core.parameters import Parameters, Weights
from distrl.core.printing import significant
from distrl.core.ranks import Ranks
from distrl.evaluation.episodes import DEFAULT_MAX_STEPS, step_limit
from distrl.learner.resident import ResidentActor
from distrl.learner.server import ActorServer
from distrl.learner.state import PendingUpdates, RunState
from distrl.telemetry.catalog import MetricValues, labelled
from distrl.transport.messages import EvalRequest, EvalResult

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_MIN_STEP_LIMIT = 1000  # where the environment declares no time limit
# A confirmation takes about this share of the steps trained so far. After a failed one, the run trains twice
# that share before the next.
_CONFIRMING_SHARE = 0.1
_FIRST_EPISODES, _MAX_CONFIRMING_EPISODES = 5, 1000
_CONFIRMING_SEEDS = range(2**30, 2**31, 10_000)  # apart from each other's, and from those of `distrl eval`


def is_evaluated(config: Config, progress: Progress) -> bool:
    """Whether evaluations choose the best policy. The last one is then evaluated too."""
    return bool(
        config.eval_every or not config.steps or (config.stop_return is not None and progress.evaluation)
    )


class Evaluator:
    """Actors play the episodes. All ranks must make the same calls, and they get the same results."""

    def __init__(
        self,
        config: Config,
        state: RunState,
        pending: PendingUpdates,
        actors: ActorServer | ResidentActor,
        ranks: Ranks,
        saver: Saver | None,
    ) -> None:
        self.metric_values: MetricValues = {}
        self._config, self._state, self._progress, self._pending = config, state, state.progress, pending
        self._actors, self._ranks, self._saver = actors, ranks, saver
        self._running: dict[Future[EvalResult], Checkpoint] = {}
        self._periodic_at = self._confirmation_at = 0  # in steps
        self._has_cut_episodes = False

    def evaluate_if_due(self, keep_waiting: Callable[[], bool]) -> None:
        """Call it between updates. While it waits for a result, it calls `keep_waiting` repeatedly."""
        config, progress = self._config, self._progress
        self._collect()
        self._raise_step_limit()
        if progress.env_steps >= config.steps:
            self.evaluate_final(keep_waiting)
            return
        if self._may_have_reached_goal():
            self._confirmation_at = math.ceil(progress.env_steps * (1 + 2 * _CONFIRMING_SHARE))
            self._confirm(keep_waiting)
        if (every := config.eval_every) and progress.env_steps >= self._periodic_at and not self._ranks.rank:
            self._periodic_at = (progress.env_steps // every + 1) * every
            if not progress.current_evaluation and (self._actors.size or not self._running):
                self._start(self._checked_policy(), self._periodic_request())

    def evaluate_final(self, keep_waiting: Callable[[], bool]) -> None:
        """Evaluates the final policy, if the run has evaluations at all."""
        progress = self._progress
        if not is_evaluated(self._config, progress) or progress.current_evaluation or not progress.updates:
            return
        if self._config.steps and not self._config.eval_every:
            self._confirm(keep_waiting)
            return
        policy = self._checked_policy()
        if result := self._play(self._periodic_request(), False, keep_waiting):
            progress.evaluation = found = self._report(policy, result)
            self._offer_as_best(policy, found)

    def note_call(self) -> None:
        """Forgets the evaluations so far and those under way, since the task may have changed."""
        self._actors.evaluations.withdraw(self._running)
        self._running.clear()
        self.metric_values, self._confirmation_at = {}, 0
        if self._saver:
            self._saver.note_calls(self._progress.calls.count)

    def _raise_step_limit(self) -> None:
        """All evaluations share one step limit. When it grows, a best policy that was cut is repeated."""
        config, progress = self._config, self._progress
        least = DEFAULT_MAX_STEPS
        if config.eval_every and config.stop_return is None:
            least = min(max(config.eval_every // config.eval_episodes, _MIN_STEP_LIMIT), least)
        if (needed := step_limit(progress.mean_episode_length, least)) <= progress.eval_max_steps:
            return
        progress.eval_max_steps = max(needed, 2 * progress.eval_max_steps)  # so that it seldom moves
        if self._saver and self._saver.evaluated_best:
            self._repeat_if_cut_sooner(self._saver.evaluated_best)

    def _repeat_if_cut_sooner(self, policy: Checkpoint) -> None:
        found = policy.progress.current_evaluation
        if found and found.is_cut and found.max_steps < self._progress.eval_max_steps:
            self._start(policy, self._periodic_request()._replace(parameters=_parameters(policy)))

    def _start(self, policy: Checkpoint, request: EvalRequest) -> None:
        progress = policy.progress.model_copy(update={"eval_max_steps": request.max_steps})
        self._running[self._actors.evaluate(request, is_awaited=False)] = replace(policy, progress=progress)

    def _may_have_reached_goal(self) -> bool:
        progress, goal = self._progress, self._config.stop_return
        if goal is None or progress.mean_return is None or not progress.updates:
            return False
        # Exploration can keep the mean return below the goal for good, while the policy itself is above it.
        is_late = 2 * progress.env_steps >= self._config.steps
        is_promising = is_late or reaches(progress.mean_return, goal)
        return is_promising and progress.env_steps >= self._confirmation_at

    def _confirm(self, keep_waiting: Callable[[], bool]) -> None:
        """Tests `stop_return` on a number of episodes that is fixed first. The first few can only refute."""
        config, progress, policy = self._config, self._progress, self._checked_policy()
        assert config.stop_return is not None
        affordable = int(_CONFIRMING_SHARE * progress.env_steps / max(progress.mean_episode_length or 1, 1))
        least = max(MIN_CONFIRMING_EPISODES, config.eval_episodes)
        episodes = max(min(affordable, _MAX_CONFIRMING_EPISODES), least)
        seed = _CONFIRMING_SEEDS[progress.version % len(_CONFIRMING_SEEDS)]
        first = self._request(seed, _FIRST_EPISODES)
        if not (result := self._play(first, True, keep_waiting)):
            return
        if not _as_return(progress, result).refutes(config.stop_return):
            rest = first._replace(first_seed=seed + first.episodes, episodes=episodes - first.episodes)
            if not (more := self._play(rest, True, keep_waiting)):
                return
            result = _pooled([result, more])
        found = self._report(policy, result)
        is_confirmed = found.confirms(config.stop_return)
        is_at_goal = progress.mean_return is not None and reaches(progress.mean_return, config.stop_return)
        # A late attempt that fails must not replace a peak that the mean return has chosen as the best.
        if is_confirmed or is_at_goal or is_evaluated(config, progress):
            progress.evaluation = found
            self._offer_as_best(policy, found)
        if not (is_confirmed or self._ranks.rank):
            log.info(
                "At step %s the noise-free policy scores %s (standard error %s) over %d episodes%s, which "
                "does not confirm stop_return.",
                *(f"{progress.env_steps:,}", significant(found.mean)),
                *(significant(found.standard_error, 2), found.episodes),
                f" cut at {found.max_steps:,} steps" if found.is_cut else "",
            )

    def _periodic_request(self) -> EvalRequest:
        """Every version plays the same episodes, but new games, since a few lucky ones would mislead."""
        seed = 0 if self._state.is_ranked_by_return else self._progress.version
        return self._request(seed, self._config.eval_episodes)

    def _request(self, first_seed: int, episodes: int) -> EvalRequest:
        return EvalRequest(self._state.parameters, first_seed, episodes, self._progress.eval_max_steps)

    def _checked_policy(self) -> Checkpoint:
        self._pending.check_all()
        return self._state.policy_snapshot()

    def _play(
        self, request: EvalRequest, is_shared: bool, keep_waiting: Callable[[], bool]
    ) -> EvalResult | None:
        """Evaluates on the first rank that has actors, and if `is_shared` divides the episodes among them.

        Every rank gets the result, or None if the run must stop first.
        """
        ranks, actors = self._ranks, self._actors
        parts: list[Future[EvalResult]] = []
        try:
            while keep_waiting():
                results = [part.result() for part in parts if part.done()]
                is_done = 0 < len(results) == len(parts)
                have_actors, are_done = zip(*ranks.gather_ints(actors.size > 0, is_done), strict=True)
                if any(are_done):
                    return _broadcast_result(
                        ranks, are_done.index(True), _pooled(results) if is_done else None
                    )
                if not parts and any(have_actors) and have_actors.index(True) == ranks.rank:
                    shares = _shares(request, max(actors.size, 1) if is_shared else 1)
                    parts = [actors.evaluate(share, is_awaited=True) for share in shares]
                if parts:
                    wait(parts, _TICK_SECONDS)
                else:
                    time.sleep(_TICK_SECONDS)
            return None
        finally:
            actors.evaluations.withdraw(parts)
            self._collect()

    def _collect(self) -> None:
        for result in [one for one in self._running if one.done()]:
            policy = self._running.pop(result)
            if not result.cancelled():
                self._offer_as_best(policy, self._report(policy, result.result()))

    def _report(self, policy: Checkpoint, result: EvalResult) -> EvaluatedReturn:
        found = _as_return(policy.progress, result)
        if result.cut_at and not (self._has_cut_episodes or self._ranks.rank):
            self._has_cut_episodes = True
            log.warning(
                "The environment declares no time limit, and an evaluation's episodes had not ended after %d "
                "steps, so it has no eval_return. To set their length, wrap it in Gymnasium's TimeLimit.",
                result.cut_at,
            )
        if found.version >= (self.metric_values.get("eval_version") or 0):
            name = f"eval_capped_return/{found.max_steps}" if found.is_cut else "eval_return"
            values: MetricValues = {name: found.mean, "eval_version": found.version}
            if result.success_rate is not None:
                values["eval_success_rate"] = result.success_rate
            if tally := result.tally:
                values |= labelled("eval_games", tally._asdict()) | {"eval_score": tally.score}
                values["eval_score_low"], values["eval_score_high"] = tally.interval
            self.metric_values = values
        return found

    def _offer_as_best(self, policy: Checkpoint, found: EvaluatedReturn) -> None:
        if self._saver and self._state.is_ranked_by_return:
            policy = replace(policy, progress=policy.progress.model_copy(update={"evaluation": found}))
            self._saver.note_evaluated(policy)
            self._repeat_if_cut_sooner(policy)


def _shares(request: EvalRequest, actors: int) -> list[EvalRequest]:
    parts = np.array_split(request.first_seed + np.arange(request.episodes), min(actors, request.episodes))
    return [request._replace(first_seed=int(seeds[0]), episodes=len(seeds)) for seeds in parts]


def _pooled(results: Sequence[EvalResult]) -> EvalResult:
    """The mean and standard deviation over the episodes of all these results."""
    if len(results) == 1:  # a match is never shared
        return results[0]
    counts, means, stds = np.array([(one.episodes, one.mean_return, one.std_return) for one in results]).T
    mean = float(np.average(means, weights=counts))
    std = math.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=counts))
    rates = [one.success_rate for one in results]  # episodes that do not report success have not succeeded
    has_rate = any(rate is not None for rate in rates)
    success_rate = float(np.average([rate or 0.0 for rate in rates], weights=counts)) if has_rate else None
    return EvalResult(int(counts.sum()), mean, std, max(one.cut_at for one in results), None, success_rate)


def _parameters(policy: Checkpoint) -> Parameters:
    return Parameters(policy.progress.version, Weights.of(policy.policy), policy.statistics)


def _as_return(progress: Progress, result: EvalResult) -> EvaluatedReturn:
    return EvaluatedReturn(
        version=progress.version,
        episodes=result.episodes,
        mean=result.mean_return,
        standard_error=result.std_return / math.sqrt(max(result.episodes - 1, 1)),
        score=result.tally.score if result.tally else None,
        success_rate=result.success_rate,
        max_steps=progress.eval_max_steps,
        is_cut=bool(result.cut_at),
    )


def _broadcast_result(ranks: Ranks, rank: int, own: EvalResult | None) -> EvalResult:
    arrays = {}
    if own:
        rate = math.nan if own.success_rate is None else own.success_rate
        arrays["result"] = np.array([*own[:4], rate, *(own.tally or ())], float)
    episodes, mean, std, cut_at, rate, *counts = ranks.gather(arrays)[rank]["result"].tolist()
    tally = MatchResult(*map(int, counts)) if counts else None
    return EvalResult(int(episodes), mean, std, int(cut_at), tally, None if math.isnan(rate) else rate)
