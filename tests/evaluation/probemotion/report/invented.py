"""Invented results, to draw reports from."""

import itertools

import numpy as np

from sdm_jax.sdm.probe_results import Sample, Score, TaskResult

OURS = ["primary", "residual", "both"]
FROZEN = [
    "".join(parts)
    for parts in itertools.product(
        ["cls", "mean"], ["_concat", "_diff"], ["", "_all_pairs"], ["", "_all_blocks"]
    )
]
OTHERS = [*(f"untrained_{x}" for x in OURS), *FROZEN, "external_other_model"]


def score(task, descriptor, value, frames=3, metric="mse"):
    """Each figure differs from the others, so that a swap of two shows."""
    figures = value * np.array([0.97, 1, 0.92, 1.09, 1.02])
    return Score(task, descriptor, frames, frames == 3, metric, *figures.tolist())


def task(name, components=(), lengths=(2, 3, 4), seed=0, clips=50):
    """A regression task, or with no components a classification."""
    rng = np.random.default_rng(seed)
    metric, scale = ("mse", 1) if components else ("accuracy", 80)
    rows = [(x, rng.uniform(0.3, 0.7), n) for x in OURS for n in lengths]
    rows += [(x, rng.uniform(0.8, 1.1), 3) for x in OTHERS]
    scores = [score(name, x, scale * value, n, metric) for x, value, n in rows]
    truth = rng.normal(0, 0.1, (clips, len(components)))
    predicted = 0.7 * truth + rng.normal(0, 0.04, truth.shape)
    frames = rng.integers(0, 256, (2, 3, 16, 16, 3), np.uint8)
    samples = [Sample(f"clip {i}", frames[i], truth[i], predicted[i]) for i in range(2)]
    token = "residual" if name.endswith("object") else "primary"
    arrays = (truth, predicted) if components else (None, None)
    return TaskResult(name, token, components, ["A note."], 1200, clips, scores, *arrays, samples)


def metrics(steps, sources=()):
    """Rows every 100 steps, with held-out figures on every twentieth."""
    rows = []
    for step in range(0, steps + 1, 100):
        loss = 0.3 + (1 + step / 500) ** -0.5
        rows.append(dict(step=step, loss=loss + 0.02 * np.sin(step)))
        for suffix in ["", *(f"/{x}" for x in sources)] * (step % 2000 == 0):
            values = dict(loss=loss, shuffled=loss + 0.1, no_change=0.8)
            rows[-1] |= {f"held_out_{key}{suffix}": x for key, x in values.items()}
    return rows
