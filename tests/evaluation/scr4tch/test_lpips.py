import numpy as np
import torch

from sdm_jax.evaluation.scr4tch import lpips


def test_the_distance_is_that_of_the_papers_formula_in_pytorch():
    rng, weights, channels = np.random.default_rng(0), [], 3
    for block in lpips.BLOCKS:
        layers = []
        for _ in block:
            kernel = rng.normal(0, 0.25, (6, channels, 3, 3)).astype("f4")
            layers, channels = [*layers, (kernel, rng.random(6, "f4"))], 6
        weights.append((layers, rng.random(6, "f4")))
    images = rng.random((2, 2, 35, 50, 3), "f4")

    shift, scale = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]])
    pair = [((2 * torch.tensor(x) - 1 - shift) / scale).permute(0, 3, 1, 2) for x in images]
    expected, functions = 0, torch.nn.functional
    for layers, linear in weights:
        for layer in layers:
            pair = [functions.conv2d(x, *map(torch.tensor, layer), padding=1).relu() for x in pair]
        squares = (functions.normalize(pair[0]) - functions.normalize(pair[1])) ** 2
        expected += functions.conv2d(squares, torch.tensor(linear).view(1, -1, 1, 1)).mean(
            (1, 2, 3)
        )
        pair = [functions.max_pool2d(x, 2) for x in pair]
    np.testing.assert_allclose(lpips.distance(weights, *images), expected, rtol=1e-4)
