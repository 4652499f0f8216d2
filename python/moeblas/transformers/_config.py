from __future__ import annotations

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._names import PRECISIONS, number_of
from .._weights import type_info

METHOD = "moeblas"
FORMAT_VERSION = 1  # of saved folders


@register_quantization_config(METHOD)
class MoeblasConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers' `from_pretrained`.

    `type` is what float experts are quantized to; without it they are packed as they are stored. `dense_type` is the
    same for the other linear layers and the embedding, and is q8_0 by default if there is a `type`. With
    `dense_type="float"`, those are all ordinary parameters. `precision` is how far activations may be rounded.
    """

    def __init__(
        self,
        type: str | None = None,
        dense_type: str | None = None,
        precision: str = "auto",
        *,
        format_version: int = FORMAT_VERSION,
        quant_method: str = METHOD,
    ) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"the model was saved in format {format_version!r}, and this moeblas reads {FORMAT_VERSION}: upgrade it"
            )
        number_of(precision, PRECISIONS, "precision")
        self.quant_method, self.format_version, self.precision = quant_method, format_version, precision
        self.type = None if type is None else type_info(type).name
        if dense_type is None:
            self.dense_type = None if type is None else "q8_0"
        else:
            self.dense_type = "float" if str(dense_type).lower() == "float" else type_info(dense_type).name
