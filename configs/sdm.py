"""The paper's model, data and schedule. Every other SDM config starts from this one.

    python -m sdm_jax.main --config configs/sdm.py

The paper's mix needs Kubric scenes, SSv2 and DL3DV (docs/reproducing.md). With none of them, the
command trains on our own scenes, which it renders as it goes, and says so.

docs/training.md lists the variants, each of which is one override. A comment that starts with
"ours" marks an addition to the paper.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0  # It seeds the weights, the order of clips and the streamed scenes.
    config.init_from = ""  # a work directory or an export to start from; see finetune.py
    config.steps = 200_000
    config.batch_size = 128  # clips per step, over all devices
    config.learning_rate = 6.25e-5
    config.log_every = 100
    config.eval_every = 2_000
    config.eval_at_start = True  # whether to evaluate after the first step too
    config.eval_clips = 512  # at most this many held-out clips per source
    config.checkpoint_every = 2_000
    config.keep_checkpoints = 3
    config.deterministic = False  # True makes a GPU run repeat bit for bit, but more slowly.
    config.fast_compile = False  # True compiles sooner, to code that runs slower.
    config.profile_steps = ()  # the first and last steps of an XProf trace, such as (20, 22)
    config.wandb = ""  # a Weights & Biases project to log to as well, as PROJECT or ENTITY/PROJECT

    config.speed = dict(  # These leave the result as it is, apart from rounding.
        # Each device splits its clips into this many microbatches, to save memory. Unless you set
        # it, training raises it until the step fits.
        accumulate=1,
        remat=False,  # True computes the predictors' activations twice, to save memory.
        unroll=0,  # transitions per iteration of a scan; 0 means up to 8 on a GPU, and 1 elsewhere
        flash_attention=True,  # True uses cuDNN's kernel where the GPU and the shapes allow it.
    )
    config.optimizer = dict(
        name="adamw",  # or "muon"
        warmup_steps=1_000,
        hold=0.0,  # the fraction of the steps after warmup at the full rate, before cosine decay
        beta2=0.95,
        weight_decay=0.05,
        clip_norm=1.0,
    )
    config.model = dict(
        width=768,
        heads=12,
        extractor_depth=4,
        predictor_depth=2,
        registers=4,
        joint=False,  # With True, one extractor gives both tokens.
        variant="",  # MODULE:CLASS of your own subclass of SDM: see examples/third_token.py
        pair_mixing=False,  # ours: see docs/method.md
        matching=False,  # ours: the extractors fit the tokens to matches between patches
        warping=False,  # ours: the predictors move the features by the tokens' displacements
        dtype="bfloat16",  # for matmuls; the weights and the loss are float32
    )
    config.initialisation = dict(  # See docs/method.md.
        priors=True,  # ours: the model starts as a crude estimator of flow, and learns far sooner
        head_gain=0.01,  # Without priors, it scales the head's variance, for a first loss near 1.
    )
    config.loss = dict(
        static_scene=True,  # With False, static-scene clips count as unlabelled.
        static_camera=True,
        static_camera_weight=0.5,
        distance="mse",  # or "l1"
    )
    config.features = dict(
        backbone="facebook/dinov2-with-registers-base",  # a Hugging Face name or a folder
        blocks=(),  # Empty means all of the backbone's blocks, and (-1,) the last alone.
        image_size=224,  # a side, or a height and a width, such as (224, 392)
        fps=2.0,
        projection=0,  # ours: keep this many principal components; 0 keeps every channel
        brightness=0,  # ours, for matching: each patch also holds brightness² grey samples
        dtype="auto",  # of the backbone's matmuls: bfloat16, or float32 to extract on a CPU
    )
    config.data = dict(
        root="data/sdm",  # the folder for rendered clips and feature stores
        store="features",  # the store's folder under the root
        # The store holds "features", or "frames" for the step to encode. "auto" takes features if
        # they are stored already or fit in the host's memory: see docs/scaling.md.
        feed="auto",
        stream=True,  # With frames, `world` and `synthetic` are rendered as needed, and not stored.
        frames=5,  # per clip
        # The mix lists sources with their weights. docs/training.md gives the other sources.
        mix="kubric:2,ssv2:1,dl3dv:1",
        # These weigh the kinds of rendered clip: static scene, static camera, and both moving.
        kinds=(2, 1, 1),
        # A folder of your own videos fills half of each batch, unless the mix gives its weight.
        videos="",
        source_fps=0.0,  # the frame rate of your image folders, and of files that state none
        skip_cuts=True,  # It leaves out clips that span a cut between two shots.
        # A folder of features that you extracted joins the mix likewise. See docs/own-data.md.
        features="",
        features_videos="",  # a folder with some of their videos, if none lies beside its array
        features_fps=0.0,  # their frame rate, if it is above features.fps
        synthetic=dict(clips=180_000, validation_clips=512, frames=10),
        world=dict(clips=180_000, validation_clips=512, frames=5),  # ours: see docs/scenes.md
        photos="",  # a folder of photographs, which then give half of the world's textures
        kubric=dict(  # see docs/scenes.md
            clips=180_000,
            validation_clips=512,
            frames=10,  # per scene, in training and in the probe
            objects="",  # a folder of .obj files; simple shapes without one
            backgrounds="",  # a folder of .hdr or .exr panoramas; patterns without one
            samples=64,  # rays per pixel
            denoise=True,
            threads=0,  # for each Blender process; 0 means one per core
            python=".venv-kubric/bin/python",  # in the environment that `make kubric` builds
            folder="",  # Kubric output from elsewhere, to train on in place of our own scenes
        ),
        tfds=dict(  # see docs/own-data.md
            folder="",  # a prepared dataset, which holds dataset_info.json
            fps=0.0,  # its videos' frame rate; 0 means their own: 12 for MOVi and 24 for DAVIS
            export="",  # `sdm render` also writes the ray-cast clips here, as a dataset
        ),
        # These are the folders of datasets as downloaded. docs/reproducing.md has layouts.
        ssv2="",
        dl3dv="",
        dl3dv_fps=0.0,  # the frame rate of scenes whose duration is unknown; 0 leaves them out
        skip_repeats=True,  # It leaves out DL3DV scenes with fewer images a second than `fps`.
        davis="",
        youtube_vos="",
        camerabench="",
        threads=8,  # the number of threads that read the store
        allow_changes=False,  # True resumes a run even if the stored videos have changed.
    )
    config.probe = dict(
        tasks="",  # task names, separated by commas; empty means all
        frames=(2, 3, 4, 5, 6, 7),  # context lengths to try, besides each task's standard one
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
    config.readouts = dict(  # ours: readouts give a table of motion; see docs/builtin.md
        fit=True,  # after training. With False, only if the model in `init_from` had any.
        clips=2_048,  # the number of `world` clips to fit them on
        test_clips=256,
        simulated=2_000,  # for matching: further scenes, whose matches come from their geometry
        steps=2_000,  # for matching, whose readouts are networks; others are linear
    )
    # This many devices shard the weights and the optimiser's state between steps. During a step,
    # each still holds all weights and gradients: see docs/scaling.md.
    config.mesh = dict(fsdp=1)
    return config
