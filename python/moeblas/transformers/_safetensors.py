"""The configuration and the weights outside the routed experts, from a folder of safetensors files."""

from __future__ import annotations

import re
from pathlib import Path

import transformers

from .._model import Model
from ._weights import FLOAT_TYPES, LazyTensor, lazy_tensor, other_tensors

# These only say how the checkpoint's makers would round activations and the cache of keys and values.
_ROUNDING = re.compile(r"\.([qkv]_scale|input_scale|input_global_scale|input_zero_point|activation_scale)$")
_VISION = re.compile(r"(model\.)?(visual|vision_model|(vision|audio)_encoder|multi_modal_projector)\.")
_SPEECH = ("talker.", "code2wav.")


def read_config(folder: Path) -> transformers.PreTrainedConfig:
    """Without its `quantization_config`, which transformers would act on."""
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3 under a name that transformers lacks
        config = transformers.DeepseekV3Config.from_dict(settings | {"model_type": "deepseek_v3"})
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, "thinker_config", config)  # the part of Qwen3-Omni that writes text
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


class SafetensorsSource:
    # The tensors have the file's names, which transformers maps to its own.
    needs_renaming = True

    def __init__(self, files: Model, config: transformers.PreTrainedConfig) -> None:
        self.files, self.config = files, config

    def tensors(self, model: transformers.PreTrainedModel, moe_layers: set[int]) -> dict[str, LazyTensor]:
        names = other_tensors(self.files, moe_layers, model.config.get_text_config().num_hidden_layers)
        if hasattr(self.config, "vision_config") and not hasattr(model.config, "vision_config"):
            names = [name for name in names if not _VISION.match(name)]
        names = [name for name in names if not name.startswith(_SPEECH)]
        # Reading NAME.weight of a quantized linear layer uses all of NAME's tensors but its bias, or fails.
        quantized = {name.rpartition(".")[0] for name in names if self.holds_codes(name)}
        plain = [name for name in names if name.rpartition(".")[0] not in quantized or name.endswith(".bias")]
        return {
            name: lazy_tensor(self.files, name)
            for name in (*plain, *(f"{module}.weight" for module in quantized))
            if not _ROUNDING.search(name)
        }

    def holds_codes(self, name: str) -> bool:
        if name.endswith(".weight"):
            return len(self.files.shapes[name]) > 1 and self.files._tensors[name].type not in FLOAT_TYPES
        return name.endswith((".qweight", ".weight_packed"))
