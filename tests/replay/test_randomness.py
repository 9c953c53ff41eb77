import numpy as np
import torch

from distrl.replay.randomness import CountedRandom

CPU = torch.device("cpu")


def test_the_numbers_are_splitmix64s():
    """The generator's published first outputs for the seed 1234567. Its last step changes only low bits."""
    random = CountedRandom((0,), CPU)
    random._start = 1234567
    expected = np.array([6457827717110365317, 3203168211198807973, 9817491932198370423]) / 2**64
    np.testing.assert_allclose(random.uniform(range(1, 4), 1)[:, 0], expected, atol=2**-30, rtol=0)


def test_normal_numbers_have_a_gaussians_moments_and_follow_no_neighbour():
    first, second = (CountedRandom((7, n), CPU).normal(range(1000), 500).double().numpy() for n in (0, 1))
    np.testing.assert_allclose([np.mean(first**power) for power in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.04)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.mean(one * other)) < 0.006
