"""Which class generates text for a configuration."""

from __future__ import annotations

import functools
from typing import Any

import transformers
from torch import nn

# For these, transformers has a head only in the multimodal model. By model_type: the class of the layers alone.
_HEADLESS = {
    "glm5_next_text": "Glm5NextTextModel",
    "mistral_large4_text": "MistralLarge4TextModel",
    "step3p5": "Step3p7TextModel",
}


def build(config: transformers.PreTrainedConfig, **options: Any) -> transformers.PreTrainedModel:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_config(config, **options)
    if config.model_type == "mistral4":
        return transformers.Mistral4ForCausalLM._from_config(config, **options)
    if config.model_type in _HEADLESS:
        return with_head(_HEADLESS[config.model_type])._from_config(config, **options)
    raise ValueError(f"transformers has no model that generates text for the model_type {config.model_type!r}")


@functools.cache
def with_head(name: str) -> Any:
    layers = getattr(transformers, name)

    class ForCausalLM(layers.__base__, transformers.GenerationMixin):  # type: ignore[name-defined]
        config_class, _tied_weights_keys = layers.config_class, {"lm_head.weight": "model.embed_tokens.weight"}
        forward = transformers.LlamaForCausalLM.forward

        def __init__(self, config: transformers.PreTrainedConfig) -> None:
            super().__init__(config)
            self.model, self.lm_head = layers(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return blank_with_head, (name,), self.__getstate__()

    # transformers reads a class's module to learn which attention and experts it can run.
    ForCausalLM.__name__, ForCausalLM.__module__ = name.replace("Model", "ForCausalLM"), layers.__module__
    return ForCausalLM


def blank_with_head(name: str) -> Any:
    """Pickles name this function, since they cannot name the class."""
    return object.__new__(with_head(name))
