"""The paper's ablations: the overrides that give each, and the scores that the paper prints.

No score here was measured by this project.
"""

from typing import Any, NamedTuple

from sdm_jax.evaluation.probemotion.report_tables import PUBLISHED

# A column of the table is a task and the token that is probed.
COLUMNS = {
    "Kubric camera, p": ("kubric_camera", "primary"),
    "Kubric camera, r": ("kubric_camera", "residual"),
    "Kubric object, p": ("kubric_object", "primary"),
    "Kubric object, r": ("kubric_object", "residual"),
    "DL3DV": ("dl3dv", "primary"),
    "DAVIS": ("davis", "primary"),
    "YouTube-VOS": ("youtube_vos", "primary"),
    "CameraBench": ("camerabench", "primary"),
    "SSv2": ("ssv2", "primary"),
}
CAMERA_P, CAMERA_R, OBJECT_P, OBJECT_R, DL3DV, *_, SSV2 = COLUMNS


class Variant(NamedTuple):
    """One row of the paper's tables."""

    overrides: dict[str, Any]
    published: dict[str, float]  # by column


def _weight(weight: float, error: float, accuracy: float) -> Variant:
    return Variant({"loss.static_camera_weight": weight}, {OBJECT_R: error, SSV2: accuracy})


def _backbone(store: str, name: str, accuracy: float) -> Variant:
    return Variant({"features.backbone": name, "data.store": store}, {SSV2: accuracy})


_P, _R = PUBLISHED["SDM, p"], PUBLISHED["SDM, r"]
VARIANTS = {
    "full": Variant({}, dict(zip(COLUMNS, [_P[0], _R[0], _P[1], _R[1], *_P[2:]], strict=True))),
    "no_static_scene": Variant({"loss.static_scene": False}, {CAMERA_P: 0.18, CAMERA_R: 0.21}),
    "no_static_camera": Variant({"loss.static_camera": False}, {OBJECT_P: 0.14, OBJECT_R: 0.38}),
    "joint": Variant(
        {"model.joint": True}, {CAMERA_P: 0.19, CAMERA_R: 0.23, OBJECT_P: 0.16, OBJECT_R: 0.15}
    ),
    "no_real_video": Variant({"data.mix": "kubric"}, {DL3DV: 0.91, SSV2: 10.7}),
    "l1": Variant({"loss.distance": "l1"}, {OBJECT_R: 0.30}),
    "weight_0.1": _weight(0.1, 0.41, 25.1),
    "weight_0.25": _weight(0.25, 0.35, 24.3),
    "weight_1": _weight(1.0, 0.14, 17.7),
    "last_block": Variant(
        {"features.blocks": -1, "data.store": "last_block"}, {CAMERA_P: 0.50, DL3DV: 0.89}
    ),
    "mae": _backbone("mae", "facebook/vit-mae-base", 14.1),
    "siglip": _backbone("siglip", "google/siglip-base-patch16-224", 11.6),
    "dinov3": _backbone("dinov3", "facebook/dinov3-vitb16-pretrain-lvd1689m", 27.0),
}
