"""Plots the held-out loss and the probe's errors that SDM runs logged while they trained.

python examples/learning_curves.py curves.png runs/quick runs/no_priors
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from sdm_jax.training.metrics import read_metrics

PANELS = dict(
    held_out_loss="Held-out loss",
    probe_camera_primary="Camera error, from p",
    probe_object_residual="Object error, from r",
)

out, *workdirs = map(Path, sys.argv[1:])
figure = Figure((10, 3), layout="constrained")
for axes, (metric, title) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
    for workdir in workdirs:
        # The loss of step 1 would squeeze the rest into a line.
        rows = [row for row in read_metrics(workdir) if metric in row and row["step"] > 1]
        axes.plot([x["step"] for x in rows], [x[metric] for x in rows], label=workdir.name)
    axes.set(title=title, xlabel="step", ylim=(0, 1.1) if "probe" in metric else None)
    axes.grid(alpha=0.3)
figure.axes[0].legend()
figure.savefig(out, dpi=110)
