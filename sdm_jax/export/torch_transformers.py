"""Lets `transformers.AutoModel` load an export, through the `auto_map` in its config.json.

The two classes are defined when they are first asked for, so nothing else needs transformers.
"""

import functools
import os
from pathlib import Path
from typing import Any

from torch import nn

from sdm_jax.errors import UserError
from sdm_jax.export.torch_model import SDM
from sdm_jax.sdm.hub import CONFIG, WEIGHTS, read_config

# These arguments of `from_pretrained` say where the files are.
HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "revision"}
HUB_OPTIONS |= {"subfolder", "token"}
# These come from AutoModel itself, or ask for what is always done.
MOOT_OPTIONS = {"_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "name_or_path"}
MOOT_OPTIONS |= {"trust_remote_code", "use_safetensors", "weights_only", "low_cpu_mem_usage"}
MOOT_OPTIONS |= {"safe_serialization", "max_shard_size"}


def __getattr__(name: str) -> type:
    if name in ("SDMConfig", "SDMModel"):
        return _transformers_classes()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@functools.cache
def _transformers_classes() -> dict[str, type]:
    import transformers

    class SDMConfig(transformers.PreTrainedConfig):
        """An export's config.json, with each of its keys as an attribute."""

        model_type = "sdm"

    class SDMModel(SDM, transformers.PreTrainedModel):  # type: ignore[misc]
        """An `SDM` that is also a transformers model, and whose `config` is an `SDMConfig`.

        It loads and saves as `SDM` does. transformers' own code would skip the checksum, drop the
        probes, and save a checksum that no longer fits the weights.
        """

        config_class = SDMConfig
        main_input_name = "clips"
        _supports_sdpa = True

        def __init__(self, config: SDMConfig) -> None:
            transformers.PreTrainedModel.__init__(self, config)
            common = transformers.PreTrainedConfig().to_dict().keys() - {"model_type"}
            self._build({key: x for key, x in config.to_dict().items() if key not in common})
            self.post_init()

        def _init_weights(self, module: nn.Module) -> None:
            """Leaves each layer as PyTorch initialised it."""

        @classmethod
        def from_pretrained(  # type: ignore[override]
            cls,
            name: str | os.PathLike[str],
            dtype: Any = None,
            device: Any = None,
            *,
            device_map: Any = None,
            torch_dtype: Any = None,
            config: SDMConfig | None = None,
            **options: Any,
        ) -> SDM:
            """Loads an export, and checks its weights.

            Args:
                name: The export's folder, or its Hugging Face name.
                dtype: The type to compute in, as in `SDM.from_pretrained`.
                device: The device to load onto, as in `SDM.from_pretrained`.
                device_map: Another name for `device`. The model is never split between devices.
                torch_dtype: Another name for `dtype`.
                config: The export's own config, which AutoModel has read.
                options: The hub's options, such as `revision`, `token` and `cache_dir`.
            """
            folder = _downloaded(name, {x: options.pop(x) for x in HUB_OPTIONS & options.keys()})
            stored = read_config(folder)
            config = config or SDMConfig(**stored, name_or_path=name)  # type: ignore[call-arg]
            changed = {key: True for key, x in stored.items() if getattr(config, key, None) != x}
            _refuse_options("from_pretrained", options | changed)
            device = device_map if device is None else device
            model = cls._load(folder, lambda _: cls(config), dtype or torch_dtype, device)
            config.dtype = model.dtype
            return model

        def save_pretrained(  # type: ignore[override]
            self,
            save_directory: str | os.PathLike[str],
            is_main_process: bool = True,
            state_dict: dict[str, Any] | None = None,
            **options: Any,
        ) -> None:
            """Writes the model as an export, as `SDM.save_pretrained` does.

            Args:
                save_directory: The folder to write into. An earlier export there is replaced.
                is_main_process: Whether this process is the one that writes, among several.
                state_dict: The weights to write, if they are not the model's current ones.
                options: transformers' options for the files' format, which change nothing.
            """
            _refuse_options("save_pretrained", options)
            if is_main_process:
                self._save(save_directory, state_dict or self.state_dict())

    classes = dict(SDMConfig=SDMConfig, SDMModel=SDMModel)
    for name, made in classes.items():
        made.__qualname__ = name  # Worker processes look a class up by this name.
    return classes


def _downloaded(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    """Returns the folder with an export's config and weights, fetching them if it is on the hub."""
    import transformers.utils

    if not Path(name).is_dir():
        transformers.utils.cached_file(name, WEIGHTS, **hub_options)
    return Path(str(transformers.utils.cached_file(name, CONFIG, **hub_options))).parent


def _refuse_options(method: str, options: dict[str, Any]) -> None:
    """Raises UserError for an option that is set and would otherwise be ignored."""
    if unknown := sorted(key for key, x in options.items() if x and key not in MOOT_OPTIONS):
        raise UserError(f"{method}: an SDM cannot be given {', '.join(unknown)}. Leave that out.")
