import os

import pytest

from sdm_jax.backbones.architectures import KNOWN
from sdm_jax.backbones.loading import load_backbone
from sdm_jax.config import load_config
from sdm_jax.sdm.workload import architecture

ALWAYS = ["random", "facebook/dinov2-small"]


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_shape_is_that_of_the_real_model(name):
    if name not in ALWAYS and not os.getenv("SDM_TEST_LARGE_MODELS"):
        pytest.skip("set SDM_TEST_LARGE_MODELS=1 to download it")
    features = load_config("sdm", {"features.backbone": name, "features.blocks": (0, -1)}).features
    assert architecture(features) == load_backbone(name, (0, -1)).vit
