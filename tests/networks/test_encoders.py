import numpy as np
import pytest
from builders import model_and_collector, resolve
from commands import rows

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.core.interfaces import Hardware
from distrl.core.parameters import section
from distrl.learner.state import TrainState

UNTIDY = {"env": "CartPole-v1", "network": {"encoder": "toy_networks:Untidy"}, "run_dir": "run"}


@pytest.mark.slow
def test_actors_compute_what_the_learner_does_also_after_a_resume():
    """Dropout, or a random buffer that is drawn anew in another process, would show as a divergence."""
    keys = UNTIDY | {"ppo": {"max_lag": 0, "epochs": 2, "rollout_length": 64}}
    distrl.train(steps=2500, **keys)
    first = RunDirectory("run").latest().policy
    distrl.train(steps=5000, **keys)
    second = RunDirectory("run").latest().policy
    later = rows("run")[1:]  # the first batch moves the normaliser before its update
    assert len(later) >= 4
    assert max(row["behavior_kl"] for row in later) < 1e-9
    assert later[-1]["auxiliary_loss"] < later[0]["auxiliary_loss"]
    changed = {
        name.split(".")[3] for name in first if "module" in name and (first[name] != second[name]).any()
    }
    assert changed == {"attend", "tail", "predict"}
    assert distrl.load_policy("run").act(np.zeros(4)) in (0, 1)


def test_its_traced_update_equals_the_eager_one():
    keys = ("env=CartPole-v1", "network.encoder=toy_networks:Untidy", "network.memory=4", "envs_per_actor=4")
    traced, rollout = model_and_collector(*keys, "ppo.epochs=2")
    eager = TrainState(*resolve("actors=1", *keys, "ppo.epochs=2"), Hardware("cpu", "eager"), None)
    batch = rollout.collect()
    for model in (traced, eager):
        model.update(batch)
    assert traced._learning._trainer.step.form == "traced"
    np.testing.assert_equal(*(section("weights", model.snapshot().learning) for model in (traced, eager)))


@pytest.mark.parametrize(
    ("mode", "device"),
    [("eager", "cpu"), ("traced", "cpu"), pytest.param("traced", "cuda", marks=pytest.mark.gpu)],
)
def test_recurrent_layers_train_as_cudnn_needs_and_still_compute_what_the_actors_do(mode, device):
    keys = "env=CartPole-v1", "network.encoder=toy_networks:Recurrent", "normalize_observations=false"
    small = "envs_per_actor=4", "ppo.rollout_length=16", "ppo.epochs=2", "ppo.learning_rate=0.02"
    state, rollout = model_and_collector(*keys, *small, mode=mode, device=device)
    first = state.parameters.weights.named()
    for _ in range(3):
        rollout.load(state.parameters)
        assert abs(float(state.update(rollout.collect())["behavior_kl"])) < 1e-6
    name = "policy.encoder.module.gru.weight_hh_l1"
    assert (state.parameters.weights.named()[name] != first[name]).any()
    for is_training in (True, False):
        module = state._learning._network.train(is_training).policy.encoder.module
        assert (module.gru.training, module.lstm.training, module.dropout.training) == (True, True, False)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"encoder": "toy_networks:Brokn"}, "Did you mean 'Broken'"),
        ({"encoder": "toy_envs:Counter"}, "subclass of torch.nn.Module"),
        ({"encoder_args": {"falt": 1}}, "'falt'.*It takes: fault"),
        ({"encoder_args": {"fault": "scalar"}}, r"should return a tensor \[batch, features\]"),
        ({"encoder_args": {"fault": "squeeze"}}, r"for a batch of 1 returned \[4\]"),
        ({}, r"(?s)toy_networks\.py.*KeyError: 'camera'"),
    ],
)
def test_a_faulty_encoder_is_named(network, message):
    with pytest.raises(distrl.DistrlError, match=message):
        distrl.train(env="CartPole-v1", network={"encoder": "toy_networks:Broken", **network})
