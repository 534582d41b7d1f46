"""Scr4tch at full size, on a folder of your videos. The other Scr4tch configs start from this one.

    python -m sdm_jax.main --config configs/scr4tch.py --config.data.videos=FOLDER

It has never been trained. docs/scr4tch.md separates what the authors state from what we chose.
"""

import dataclasses

from ml_collections import ConfigDict

from sdm_jax.scr4tch.parts import Parts


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.architecture = "scr4tch"
    config.seed = 0
    config.steps = 300_000  # in both stages together
    config.batch_size = 192
    config.learning_rate = 4e-4
    config.log_every = 100
    config.eval_every = 2_000
    config.eval_clips = 192
    config.checkpoint_every = 2_000
    config.keep_checkpoints = 3
    config.deterministic = False
    config.fast_compile = False
    config.profile_steps = ()
    config.wandb = ""  # a Weights & Biases project to log to as well, as PROJECT or ENTITY/PROJECT

    config.speed = dict(
        accumulate=1,
        microbatch=1,  # A device takes at most this many clips at a time; 0 sets no limit.
        remat=True,
    )
    config.optimizer = dict(
        name="adamw",  # or "muon"
        warmup_steps=3_000,
        hold=0.0,
        beta2=0.95,
        weight_decay=0.05,
        clip_norm=1.0,
        skip_norm=2.0,  # A step with a larger gradient norm makes no update; 0 never skips.
    )
    config.stages = dict(
        first=0.5,  # the fraction of the steps that stage 1 takes
        unrendered=0.0,  # the fraction of stage 2, at its start, that renders no Gaussians
        spacing=(1, 12),  # the widest gap between a clip's frames, at a stage's start and end
    )
    config.model = dict(
        patch_size=16,
        width=768,
        depth=24,
        heads=12,
        motion_tokens=64,
        deformation_depth=2,
        contexts=3,  # This many of a clip's frames are context, and the others are targets.
        flow_cues=False,  # True helps a small model: see docs/scr4tch.md.
        matching=False,  # ours: True starts from optical flow, as the built-in model does
        relative_time=True,  # Times are standardised over a clip, so they cannot collapse.
        turn_scale=0.1,  # radians of rotation for each unit of the camera head's output
        dtype="bfloat16",  # for the transformers' matmuls
    )
    config.parts = dataclasses.asdict(Parts())  # a switch for each part, such as parts.routing
    config.augment = dict(jitter=0.9, gray=0.8, blur=0.3, per_frame=True)  # probabilities
    config.loss = dict(
        mask_teacher="latent",  # or "reprojection", or "matching"
        mask_margin=0.002,
        mask_weight=0.02,
        mask_balance=1.0,  # the weight of a pixel that the teacher calls moving
        depth_weight=0.02,
        motion_weight=1.0,  # the weight of the reprojection loss of the moved points
        smoothness_weight=0.001,
        reprojection_scales=1,
        reprojection_fades=True,  # The reprojection loss fades linearly to 0 over stage 2.
        noise_backdrop=True,  # Behind the Gaussians is noise, or else the contexts' mean colour.
    )
    config.rasteriser = dict(tile=8, capacity=1024)
    config.features = dict(image_size=256, fps=8.0)  # the size and rate of the stored frames
    config.data = dict(
        root="data/scr4tch",
        store="square",
        feed="frames",
        stream=True,  # `world` and `synthetic` are rendered as needed. False stores them.
        frames=9,  # per clip
        mix="videos",  # or world or synthetic, or several with weights
        videos="",  # a folder of video files or image folders
        source_fps=0.0,  # the frame rate of image folders, and of files that state none
        skip_cuts=True,  # It leaves out clips that span a cut between two shots.
        synthetic=dict(clips=10_000, validation_clips=192, frames=16),
        simple_scenes=False,  # True gives all `synthetic` scenes one ground and one viewpoint.
        world=dict(clips=10_000, validation_clips=192, frames=16),  # see docs/scenes.md
        threads=8,
        allow_changes=False,
    )
    config.adapt = dict(learning_rate=1e-4, batch_size=2)  # test-time training, on one device
    config.evaluation = dict(  # for `sdm probe`
        clips=512,  # rendered clips
        split="test",  # or "validation", for choosing between settings
        footage="",  # a folder of videos, each with its camera's motion in a CSV
        footage_frames=25,  # This many frames of each are scored.
        lpips=False,  # True also scores withheld views by LPIPS: see docs/scr4tch.md.
        posed="",  # a posed sequence, or a folder of them
        davis="",  # the folder of DAVIS 2017
        probe_steps=400,  # training steps of the mask probe
        adapt_steps=0,  # Posed sequences are also scored after this many test-time training steps.
    )
    config.mesh = dict(fsdp=1)
    return config
