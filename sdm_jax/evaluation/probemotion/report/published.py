"""The paper's ProbeMotion scores, as printed there. Nothing here was measured by this project."""

TITLE = "Self-Supervised Learning of Structured Dynamics from Videos"

# The tasks and their metrics are listed in the order of the columns of SCORES.
TASKS = {
    "Kubric camera": "mse",
    "Kubric object": "mse",
    "DL3DV": "mse",
    "DAVIS": "mse",
    "YouTube-VOS": "mse",
    "CameraBench": "accuracy",
    "SSv2": "accuracy",
}
SCORES = {
    "SDM": (0.16, 0.19, 0.59, 0.87, 0.71, 85.3, 23.1),
    "SDM, p": (0.16, 0.21, 0.59, 0.87, 0.71, 85.3, 23.1),
    "SDM, r": (0.28, 0.19, 0.62, 0.80, 0.79, 81.1, 12.0),
    "SDM, p and r": (0.16, 0.14, 0.56, 0.81, 0.71, 88.0, 22.1),
    "SDM, 2 frames": (0.26, 0.22, 0.59, 0.87, 0.70, 84.7, 16.7),
    "Mean-patch difference": (0.96, 0.93, 1.04, 0.78, 0.91, 67.0, 2.3),
    "CLS concatenation": (1.16, 0.78, 1.09, 0.90, 1.05, 68.6, 14.9),
    "DeltaTok": (0.29, 0.35, 0.65, 0.69, 0.75, 89.6, 13.5),
    "Best of the 1B supervised models": (0.03, 0.32, 0.52, 0.52, 0.75, 88.7, 19.8),
}
