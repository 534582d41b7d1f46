"""SigLIP's image tower gives the features that transformers gives."""

import functools

import pytest
import torch
import transformers

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.families import Siglip
from sdm_jax.backbones.loading import load_backbone
from tests.backbones.reference import SIZES, TINY, assert_matches, large_model, picture, tiny_model

BASE = "google/siglip-base-patch16-224"

check = functools.partial(
    assert_matches, normalisation=(0.5, 0.5), cls_token=False, interpolate_pos_encoding=True
)


@pytest.mark.parametrize("size", SIZES)
def test_the_image_tower_matches_and_survives_saving(tmp_path, size):
    model = tiny_model("siglip_vision_model", intermediate_size=24)
    model.save_pretrained(tmp_path)
    load_backbone(tmp_path).save(tmp_path / "saved")
    check(Backbone.restore(tmp_path / "saved"), model, picture(*size))


def test_the_text_tower_is_passed_over(tmp_path):
    tower = TINY | dict(intermediate_size=24)
    model = tiny_model("siglip", vision_config=tower, text_config=tower)
    model.save_pretrained(tmp_path)
    check(load_backbone(tmp_path), model.vision_model, picture(20, 20))


def test_the_gelu_is_the_tanh_one(tmp_path):
    model = tiny_model("siglip_vision_model", intermediate_size=24)
    # The two GELUs differ most near -2.7, where their outputs are small; this magnifies that.
    with torch.no_grad():
        mlp = model.encoder.layers[0].mlp
        mlp.fc1.weight.zero_()
        mlp.fc1.bias.fill_(-2.7)
        mlp.fc2.weight.mul_(100)
    model.save_pretrained(tmp_path)
    check(load_backbone(tmp_path), model, picture(20, 20))


def test_the_defaults_are_those_of_transformers():
    assert Siglip.DEFAULTS.items() <= transformers.SiglipVisionConfig().to_dict().items()


def test_pretrained_features_match():
    model, backbone = large_model(BASE).vision_model, load_backbone(BASE)
    for size in [(224, 224), (112, 160)]:
        check(backbone, model, picture(*size))
