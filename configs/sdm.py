"""The paper's model, data and schedule. Every other SDM config starts from this one.

It needs Kubric scenes (docs/kubric.md), SSv2 and DL3DV (docs/datasets.md).

    python -m sdm_jax.main --config configs/sdm.py

docs/training.md lists the variants, each of which is one override.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0  # of the weights and the order of clips; rendered scenes do not depend on it
    config.init_from = ""  # a work directory or an export to start from; see finetune.py
    config.steps = 200_000
    config.batch_size = 128  # clips per step, over all devices
    config.learning_rate = 6.25e-5
    config.log_every = 100
    config.eval_every = 2_000
    config.eval_clips = 512  # at most this many held-out clips per source
    config.checkpoint_every = 2_000
    config.keep_checkpoints = 3
    config.deterministic = False  # makes a GPU run repeat bit for bit, at some cost in speed
    config.fast_compile = False  # compiles sooner, to code that runs slower
    config.profile_steps = ()  # the first and last steps of an XProf trace, such as (20, 22)

    config.speed = dict(  # These leave the result as it is, but for rounding.
        accumulate=1,  # each device takes its clips in this many parts, to save memory
        remat=False,  # computes the predictors' activations twice, to save memory
        unroll=1,  # transitions per iteration of a scan
        flash_attention=True,  # cuDNN's, where the GPU and the shapes allow it
    )
    config.optimizer = dict(
        name="adamw",  # or "muon"
        warmup_steps=1_000,
        hold=0.0,  # share of the remaining steps at the full rate, before the cosine
        beta2=0.999,
        weight_decay=0.05,
        clip_norm=1.0,
    )
    config.model = dict(
        width=768,
        heads=12,
        extractor_depth=4,
        predictor_depth=2,
        registers=4,
        joint=False,  # one extractor gives both tokens
        pair_mixing=False,  # ours, not the paper's: see docs/method.md
        matching=False,  # ours: the extractors fit the tokens to matches between patches
        warping=False,  # ours: the predictors move the features by the tokens' displacements
        dtype="bfloat16",  # of matmuls; weights and the loss are float32
    )
    config.loss = dict(
        static_scene=True,  # False: those clips count as unlabelled
        static_camera=True,
        static_camera_weight=0.5,
        distance="mse",  # or "l1"
    )
    config.features = dict(
        backbone="facebook/dinov2-with-registers-base",  # a Hugging Face name or a folder
        blocks=(),  # all of them; (-1,) is the last alone
        image_size=224,
        fps=2.0,
        projection=0,  # ours: keep this many principal components; 0 keeps every channel
        brightness=0,  # ours, for matching: a patch also holds this many squared grey samples
        dtype="float32",  # of the backbone's matmuls
    )
    config.data = dict(
        root="data/sdm",  # rendered clips and feature stores
        store="features",  # the store's folder under the root
        feed="features",  # or "frames", which the step encodes: see sdm_frames.py
        frames=5,  # per clip
        mix="kubric:2,ssv2:1,dl3dv:1",  # with weights; or synthetic, world, tfds or videos
        kinds=(2, 1, 1),  # of rendered clips: static scene, static camera, both moving
        videos="",  # a folder of your own; half of each batch unless the mix gives its weight
        source_fps=0.0,  # the rate of image folders among them, and of files that state none
        synthetic=dict(clips=180_000, validation_clips=512, frames=10),
        world=dict(clips=180_000, validation_clips=512, frames=5),  # ours: see docs/world.md
        photos="",  # a folder of photographs, which then give half of the world's textures
        kubric=dict(  # see docs/kubric.md
            clips=180_000,
            validation_clips=512,
            frames=10,  # of the probe's scenes too
            objects="",  # a folder of .obj files; simple shapes without one
            backgrounds="",  # a folder of .hdr or .exr panoramas; patterns without one
            samples=64,  # rays per pixel
            denoise=True,
            threads=0,  # of each Blender; 0 is one per core
            python=".venv-kubric/bin/python",  # of the environment that `make kubric` builds
            folder="",  # train on this Kubric output, made elsewhere, instead
        ),
        tfds=dict(  # see docs/tfds.md
            folder="",  # a prepared dataset, which holds dataset_info.json
            fps=0.0,  # of its videos; 0 is their own rate, 12 for MOVi and 24 for DAVIS
            export="",  # `sdm render` also writes the ray-cast clips here, as a dataset
        ),
        # Folders of datasets as they are downloaded; docs/datasets.md gives the layouts.
        ssv2="",
        dl3dv="",
        dl3dv_fps=0.0,  # of scenes whose duration is unknown; 0 leaves them out
        davis="",
        youtube_vos="",
        camerabench="",
        threads=8,  # that read the store
        allow_changes=False,  # resume although the stored videos have changed
    )
    config.probe = dict(
        tasks="",  # with commas between them; all by default
        frames=(2, 3, 4, 5, 6, 7),  # context lengths, beside each task's standard one
        epochs=100,
        descriptors="",  # a folder of descriptors from other models; see docs/probes.md
        scr4tch="",  # a Scr4tch run, whose camera and motion tokens are scored too
        object_axes="camera",  # or "world"
        dl3dv_units="scene",  # or "raw"
        static_cameras="",  # a folder of camera estimates for DAVIS and YouTube-VOS
        synthetic=dict(clips=1_536, test_clips=512, frames=7),
        world=dict(clips=0, test_clips=512),  # ours; with 0 clips, its tasks are skipped
        kubric=dict(clips=15_000, test_clips=5_000),
    )
    config.readouts = dict(  # ours: they give a table of motion; see docs/builtin.md
        fit=False,  # after training, even if no model in `init_from` had any; needs matching
        clips=160,  # of the world, to fit them on
        test_clips=96,
        simulated=2_000,  # further scenes, whose matches are computed from their geometry
        steps=400,
    )
    config.mesh = dict(fsdp=1)  # devices that share one copy of the weights and optimiser state
    return config
