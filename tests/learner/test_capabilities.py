"""Each capability learns a task, and the same run without it does not."""

from itertools import islice

import pytest
from builders import mean_return, trained_here
from toy_envs import TAXI

import distrl
from distrl.evaluation.episodes import evaluate

SHORT = {"ppo": {"batch_size": 256, "rollout_length": 16, "minibatch_size": 64}}
BRISK = {"epochs": 4, "learning_rate": {"start": 4e-3, "end": 4e-4}}


def score(env, steps, episodes=200, **keys):
    return evaluate(trained_here(env=env, steps=steps, **keys), episodes, 0, False, None).mean_return


def test_a_cost_for_every_step_leads_to_the_end():
    """Random actions never reach MountainCar's goal, and score -200."""
    assert score("MountainCar-v0", 6e4, episodes=20) > -190


@pytest.mark.slow
def test_masks_learn_taxi():
    """`benchmarks.learning taxi` shows that these steps are too few without them."""
    masked = trained_here(env=TAXI, steps=8e4, ppo=BRISK | {"minibatch_size": 512})
    assert evaluate(masked, 50, 0, False, None).mean_return > -20


@pytest.mark.parametrize(
    "pixels", [{"near": 3000, "far": 3100}, {"near": 0.25, "far": 0.5, "dtype": "uint8", "high": 255}]
)
def test_an_image_whose_space_does_not_tell_its_scale_is_learned(pixels):
    assert score("toy_envs:Depth", 1500, env_args=pixels, **SHORT) == 1


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["simple", "nature_cnn", "resnet"])
def test_each_encoder_tells_which_way_stripes_run(encoder):
    keys = {"stop_return": 0.9, "network": {"encoder": encoder}, **SHORT}
    solved = (seed for seed in range(3) if score("lessons:Stripes", 4000, seed=seed, **keys) > 0.9)
    assert len(list(islice(solved, 2))) == 2  # the third seed runs only if one has failed


def test_a_network_without_convolutions_does_not():
    assert score("lessons:Stripes", 4000, network={"encoder": "none"}, **SHORT) < 0.7


@pytest.mark.slow
def test_an_image_and_a_vector_are_joined():
    assert score("lessons:Mirror", 4000, **SHORT) > 0.95
    for key in ("camera", "mirrored"):
        assert score("lessons:Mirror", 4000, env_args={"keys": [key]}, **SHORT) < 0.65


@pytest.mark.parametrize(
    ("harvest", "sows"),
    [
        (None, False),
        ({"weight": 1}, True),  # 3 * 0.99^4 is more than 1
        ({"weight": 0.2}, False),
        ({"weight": 1, "gamma": 0.5}, False),
    ],
)
def test_a_second_signal_counts_with_its_own_weight_and_discount(harvest, sows):
    rewards = {"harvest": harvest} if harvest else {}
    assert score("lessons:Patience", 5000, 1, rewards=rewards, **SHORT) == (0 if sows else 1)


@pytest.mark.slow
def test_novelty_opens_a_lock_that_chance_does_not():
    keys = {"ppo": {"batch_size": 512, "rollout_length": 32, "minibatch_size": 256}}
    assert score("lessons:Lock", 6e4, 1, connectors=["rnd"], **keys) == 1
    assert score("lessons:Lock", 6e4, 1, **keys) == 0


@pytest.mark.slow
def test_masks_memory_and_images_combine_in_a_real_actor():
    network = {"encoder_width": 32, "hidden": [32], "memory": 16}
    ppo = SHORT["ppo"] | BRISK | {"minibatch_size": 128}
    keys = {"network": network, "ppo": ppo, "stop_return": 0.98, "deterministic": True}
    # Without any one of the three, the most that a policy can expect is 0.5.
    assert mean_return(distrl.train(env="lessons:Recall", steps=24_000, **keys).dir, 200) > 0.9


@pytest.mark.slow
def test_agents_who_come_and_go_each_have_a_memory_of_their_own():
    assert score("lessons:Shifts", 5000, network={"memory": 16, "shared": True}, **SHORT) > 0.95
    assert score("lessons:Shifts", 5000, **SHORT) < 0.45


def test_discrete_and_continuous_actions_are_learned_together():
    assert score("lessons:Order", 1e4, **SHORT) > -0.2
