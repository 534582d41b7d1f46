"""DINOv3 gives the features that transformers gives. Its weights are gated, so these are random."""

import json

import pytest

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.loading import load_backbone
from tests.backbones.reference import SIZES, assert_matches, picture, tiny_model

VARIANTS = dict(
    base=dict(num_register_tokens=4),
    gated=dict(num_register_tokens=4, use_gated_mlp=True, hidden_act="silu"),
    bare=dict(num_register_tokens=0, query_bias=False, value_bias=False, rope_theta=10.0),
)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_and_survives_saving(tmp_path, variant, size):
    model = tiny_model("dinov3_vit", intermediate_size=24, **VARIANTS[variant])
    model.save_pretrained(tmp_path)
    load_backbone(tmp_path).save(tmp_path / "saved")
    assert_matches(Backbone.restore(tmp_path / "saved"), model, picture(*size))


def test_a_satellite_model_gets_its_own_pixel_statistics(tmp_path):
    tiny_model("dinov3_vit", intermediate_size=24, **VARIANTS["base"]).save_pretrained(tmp_path)
    usual = load_backbone(tmp_path)

    def stating(mean, std):
        text = json.dumps(dict(image_mean=mean, image_std=std))
        (tmp_path / "preprocessor_config.json").write_text(text)
        return load_backbone(tmp_path)

    assert stating([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).digest == usual.digest
    vit = stating([0.43, 0.411, 0.296], [0.213, 0.156, 0.143]).vit
    assert (vit.pixel_mean, vit.pixel_std) == ((0.43, 0.411, 0.296), (0.213, 0.156, 0.143))
