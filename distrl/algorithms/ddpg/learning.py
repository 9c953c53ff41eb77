"""The learning half of DDPG, TD3 and SAC: their update, in the form that the shared replay learner takes."""

from functools import partial

from torch import Tensor

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.algorithms.ddpg.update import CRITIC_METRICS, FEATURE_LAYERS, POLICY_METRICS, DDPGUpdate
from distrl.algorithms.off_policy.allocation import require_memory_to_update
from distrl.algorithms.off_policy.demonstrations import CLONING, IMITATION
from distrl.algorithms.off_policy.learning import OffPolicyLearning
from distrl.algorithms.off_policy.update import IMPORTANCE, NOISE, transitions_of
from distrl.core.interfaces import Hardware, Task, Tensors
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.networks.shapes import dense_weights

_IN_REWARD_UNITS = ("mean_q", "mean_target_q", "policy_loss", "temperature")


class DDPGLearning(OffPolicyLearning):
    def __init__(
        self,
        settings: DDPGSettings,
        task: Task,
        is_stochastic: bool,
        seed: int,
        builder: InputBuilderProtocol,
        hardware: Hardware,
    ) -> None:
        if hardware.device == "cpu":
            network, are_critics = task.network, [False] + [True] * settings.critics
            weights = sum(
                dense_weights(network, task.inputs.acting, task.actions.size, one) for one in are_critics
            )
            units = sum(sum(network.widths(one)) for one in are_critics)
            keys = "ddpg.batch_size, ddpg.critics or network.hidden"
            require_memory_to_update(task, settings.batch_size, weights, units, keys)
        make_update = partial(ScheduledDDPGUpdate, settings, task, is_stochastic)
        super().__init__("ddpg", settings, task, make_update, seed, builder, hardware)


class ScheduledDDPGUpdate(DDPGUpdate):
    """Adds the rest of `UpdateProtocol`: schedules, metrics and the actors' weights."""

    @property
    def period(self) -> int:
        return self._settings.policy_delay

    @property
    def noise_shape(self) -> tuple[int, ...] | None:
        return (self.noises, self._actions) if self.noises else None

    def train(self, batch: Tensors, ends_period: bool) -> Tensor:
        if CLONING in batch:
            return self.clone(transitions_of(batch), batch.get(NOISE))
        return self(
            transitions_of(batch), batch.get(IMPORTANCE), batch.get(NOISE), ends_period, batch.get(IMITATION)
        )

    def set_progress(self, progress: float) -> dict[str, float]:
        settings = self._settings
        for name, optimizer in self.optimizers.items():
            own = settings.critic_learning_rate if name == "critics" else None
            optimizer.learning_rate.fill_((own or settings.learning_rate).at(progress))
        self._entropy_change.fill_(settings.continuing.entropy_change_at(progress))
        noise = {} if self._is_stochastic else {"noise_scale": settings.noise.sigma.at(progress)}
        return noise | {"learning_rate": settings.learning_rate.at(progress)}

    def mean_metrics(self, updates: range) -> Tensors:
        means: Tensors = {}
        for names, totals, count in (
            (CRITIC_METRICS, self.critic_totals, len(updates)),
            (POLICY_METRICS, self.policy_totals, updates.stop // self.period - updates.start // self.period),
        ):
            if count:
                means |= dict(zip(names, (totals / count).unbind(), strict=True))
                totals.zero_()
        if self._is_stochastic:
            means["temperature"] = self.temperature[0]
        else:
            means.pop("entropy", None)
        means |= {name: means[name] * self.unit for name in _IN_REWARD_UNITS if name in means}
        if not getattr(self.critics.encoder, "has_auxiliary_loss", False):
            means.pop("auxiliary_loss", None)
        return means

    def acting_weights(self, progress: float, is_warming_up: bool) -> Tensors:
        owner = self.optimizers["policy" if self.policy.encoder else "critics"].parameters
        encoder = {
            name: tensor for name, tensor in owner.tensors().items() if name.startswith(FEATURE_LAYERS)
        }
        policy = {f"policy.{name}": one for name, one in (encoder | self.policy.dense.folded()).items()}
        exploring = {
            "noise_scale": self._settings.noise.sigma.at(progress),
            "warming_up": float(is_warming_up),
        }
        return policy | {name: owner.vector.new_full((), value) for name, value in exploring.items()}
