"""Which class generates text for a configuration."""

from __future__ import annotations

import functools
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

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

        def __init__(self, config: transformers.PreTrainedConfig) -> None:
            super().__init__(config)
            self.model, self.lm_head = layers(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        @can_return_tuple
        def forward(
            self,
            input_ids: Tensor | None = None,
            attention_mask: Tensor | None = None,
            position_ids: Tensor | None = None,
            inputs_embeds: Tensor | None = None,
            labels: Tensor | None = None,
            logits_to_keep: int | Tensor = 0,
            **options: Any,
        ) -> CausalLMOutputWithPast:
            inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
            result = self.model(input_ids=input_ids, **inputs, **options)
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(result.last_hidden_state[:, kept])
            if cap := getattr(self.config, "final_logit_softcapping", None):
                logits = (logits / cap).tanh() * cap
            loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
            others = {key: result.get(key) for key in ("past_key_values", "hidden_states", "attentions")}
            return CausalLMOutputWithPast(loss=loss, logits=logits, **others)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return blank_with_head, (name,), self.__getstate__()

    # transformers reads a class's module to learn which attention and experts it can run.
    ForCausalLM.__name__, ForCausalLM.__module__ = name.replace("Model", "ForCausalLM"), layers.__module__
    return ForCausalLM


def blank_with_head(name: str) -> Any:
    """Pickles name this function, since they cannot name the class."""
    return object.__new__(with_head(name))
