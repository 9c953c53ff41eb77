import numpy as np
import pytest
from builders import through
from gymnasium import spaces
from PIL import Image


def images(rng, shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype), rng.integers(256, size=(3, *shape)).astype(dtype)


@pytest.mark.parametrize("seed", range(20))
def test_resize_is_the_mean_over_each_new_pixels_area(seed):
    rng = np.random.default_rng(seed)
    (height, width, new_height, new_width), dtype = (
        rng.integers(4, 13, 4).tolist(),
        [np.uint8, np.float32][seed % 2],
    )
    space, given = images(rng, (height, width, int(rng.integers(1, 4))), dtype)
    resized = through(["channel_order", {"resize": {"size": [new_height, new_width]}}], space, given)["obs"]
    assert resized.dtype == dtype
    for image, found in zip(given, resized, strict=True):
        fine = image.repeat(new_height, 0).repeat(new_width, 1)  # a grid that both sizes divide
        expected = fine.reshape(new_height, height, new_width, width, -1).mean((1, 3), np.float64)
        np.testing.assert_allclose(found, expected, atol=0.501 if dtype == np.uint8 else 1e-3)


def test_grayscale_agrees_with_pillow():
    space, given = images(np.random.default_rng(0), (9, 8, 3))
    grey = through(["channel_order", "grayscale"], space, given)["obs"]
    assert (grey.dtype, grey.shape) == (np.uint8, (3, 9, 8, 1))
    expected = np.array([Image.fromarray(image).convert("L") for image in given], int)
    assert np.abs(grey[..., 0] - expected).mean() < 0.01


def test_grayscale_is_exact_in_sixteen_bits():
    space, given = images(np.random.default_rng(0), (200, 200, 3))
    grey = through(["channel_order", "grayscale"], space, given)["obs"]
    np.testing.assert_array_equal(grey[..., 0], np.rint(given.astype(int) @ [19595, 38470, 7471] / 65536))


@pytest.mark.parametrize(
    ("shape", "given", "axes"),
    [
        ((3, 8, 9), "auto", (1, 2, 0)),
        ((8, 9, 3), "auto", (0, 1, 2)),
        ((4, 4, 4), "auto", (0, 1, 2)),
        ((17, 8, 8), "first", (1, 2, 0)),
        ((8, 8, 17), "last", (0, 1, 2)),
    ],
)
def test_channels_end_up_last(shape, given, axes):
    space, samples = images(np.random.default_rng(0), shape)
    found = through([{"channel_order": {"given": given}}], space, samples)["obs"]
    np.testing.assert_array_equal(found, [one.transpose(axes) for one in samples], strict=True)
