from __future__ import annotations

from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._names import PRECISIONS, number_of
from .._weights import chosen_dense_type, type_info
from ..torch._cache import byte_count

METHOD = "moeblas"
FORMAT_VERSION = 1  # of saved folders


@register_quantization_config(METHOD)
class MoeblasConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers' `from_pretrained`.

    `type` is what float experts are quantized to; without it they are packed as they are stored. `dense_type` is the
    same for the other linear layers and the embedding, and is q8_0 by default if there is a `type`. With
    `dense_type="float"`, those are all ordinary parameters. `precision` is how far activations may be rounded.

    `expert_cache` is for a model that does not fit the card: its routed experts stay in host memory, and the busiest
    get this much of the card's, in bytes or as in "4GiB". It is not saved with the model.
    """

    def __init__(
        self,
        type: str | None = None,
        dense_type: str | None = None,
        precision: str = "auto",
        *,
        expert_cache: int | str | None = None,
        format_version: int = FORMAT_VERSION,
        quant_method: str = METHOD,
    ) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"the model was saved in format {format_version!r}, and this moeblas reads {FORMAT_VERSION}: upgrade it"
            )
        number_of(precision, PRECISIONS, "precision")
        self.quant_method, self.format_version, self.precision = quant_method, format_version, precision
        self.expert_cache = None if expert_cache is None else byte_count(expert_cache, "expert_cache")
        self.type = None if type is None else type_info(type).name
        self.dense_type = chosen_dense_type(type, dense_type)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "expert_cache"}
