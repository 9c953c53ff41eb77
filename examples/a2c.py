"""Advantage actor-critic (Mnih et al. 2016) for discrete actions. a2c.yaml trains with it."""

from typing import ClassVar

import torch

from distrl.algorithms import plugin


class A2CSettings(plugin.Settings):
    envs: plugin.Count = 32  # in a batch, over all actors
    rollout_length: plugin.Count = 16
    learning_rate: plugin.Schedule = plugin.Schedule(start=1e-2, end=1e-3)
    gae_lambda: plugin.Fraction = 0.95
    entropy_weight: plugin.NonNegative = 0.1
    value_scale: plugin.Positive = 30.0  # on the critic's output, which learns best when it is near 1


class A2CActing(plugin.Acting):
    def __init__(self, task, rng):
        self.policy = plugin.Network(task, task.actions.size)
        self.branches, self.rng = task.actions.branches, rng

    def explore(self, inputs):
        return {"action": self.choices(inputs).draw(self.rng)[:, 0]}

    def exploit(self, inputs):
        return {"action": self.choices(inputs).best()[:, 0]}

    def retrace(self, inputs, action):
        return plugin.Retraced(self.choices(inputs), {})

    def choices(self, inputs):
        return plugin.Choices(self.policy(inputs).numpy(), inputs.get("action_mask"), self.branches)


class A2CLearning(plugin.Learning):
    def __init__(self, settings, task, see, device):
        self.settings, self.see, self.device = settings, see, device
        self.gamma = task.signals["env"].gamma
        # With small last layers, the first policy is uniform and the first values are zero.
        self.policy = plugin.Network(task, task.actions.size, output_gain=0.01).to(device)
        self.critic = plugin.Network(task, 1, output_gain=0.01, is_critic=True).to(device)
        parameters = [*self.policy.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(parameters, betas=(0.0, 0.99))  # like RMSProp: no momentum

    def update(self, batch, progress):
        steps, bootstraps = self.see(batch)  # inputs [time * env, ...] and [env + ended episode, ...]
        values = self.values(steps)
        advantage, valid = self.advantage(batch, values, bootstraps), self.rows(batch["valid"])
        value_loss = (values.detach() + advantage - values)[valid].square().mean()
        advantage = (advantage - advantage[valid].mean()) / (advantage[valid].std(correction=0) + 1e-8)

        logits = self.policy(steps)
        if "action_mask" in steps:
            logits = logits.masked_fill(~torch.tensor(steps["action_mask"], device=self.device), -1e30)
        choices = torch.distributions.Categorical(logits=logits)
        policy_loss = -(choices.log_prob(self.rows(batch["action"])) * advantage)[valid].mean()
        entropy = choices.entropy()[valid].mean()

        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate.at(progress)
        self.optimizer.zero_grad()
        (policy_loss + value_loss - self.settings.entropy_weight * entropy).backward()
        self.optimizer.step()
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def values(self, inputs):
        return self.settings.value_scale * self.critic(inputs)[:, 0]

    @torch.no_grad()
    def advantage(self, batch, values, bootstraps):
        values = torch.cat([values, self.values(bootstraps)]).cpu().numpy()
        time, envs = batch["reward"].shape
        in_batch, at_ends = values[: (time + 1) * envs].reshape(-1, envs), values[(time + 1) * envs :]
        return self.rows(plugin.advantages(batch, in_batch, at_ends, self.gamma, self.settings.gae_lambda))

    def rows(self, column):
        """[time, env] -> [time * env]"""
        return torch.tensor(column, device=self.device).flatten()


class A2C(plugin.Algorithm):
    section = "a2c"
    settings_type = A2CSettings
    metrics: ClassVar = {
        "policy_loss": "Minus the log-probability of the action taken, times its advantage.",
        "value_loss": "The critic's mean squared error.",
        "entropy": "Entropy of the policy, in nats.",
    }

    def __init__(self, settings, task):
        super().__init__(settings, task)
        if not task.actions.is_one_choice or len(task.signals) > 1:
            raise plugin.InputError("This A2C needs Discrete actions and one reward. Use algorithm=ppo.")

    @staticmethod
    def total_envs(settings):
        return settings.envs

    def demand(self):
        fragments = max(round(self.settings.envs / self.task.envs_per_actor), 1)
        return plugin.Demand(self.settings.rollout_length, fragments, max_lag=0)

    def acting(self, rng, place):
        return A2CActing(self.task, rng)

    def learning(self, seed, sight, hardware):
        return A2CLearning(self.settings, self.task, sight, hardware.device)
