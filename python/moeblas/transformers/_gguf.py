"""The weights outside the routed experts, from a GGUF file. This undoes what llama.cpp's converter did to them."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable

import numpy as np
import torch
import transformers

from .._arrays import Array
from .._model import Matrix, Model
from ._gguf_config import gguf_config
from ._gguf_names import name_map
from ._weights import LazyTensor, lazy_tensor, other_tensors, refuse_unused

# These store each head's query and key rows with the two halves of the rotation interleaved.
_INTERLEAVED = ("llama", "granitemoe", "granitehybrid", "granite_swa")
# These store a norm's weight with the 1 that transformers adds to it.
_ONE_ADDED = ("qwen3next", "qwen35moe", "step35", "minimax-m3")


class GgufSource:
    needs_renaming = False

    def __init__(self, files: Model) -> None:
        self.files, self.config = files, gguf_config(files)
        self.unread: set[str] = set()

    def tensors(self, model: transformers.PreTrainedModel, moe_layers: set[int]) -> dict[str, LazyTensor]:
        """The configuration is inferred, so a tensor that is left over means that the model is another."""
        self.unread = set(other_tensors(self.files, moe_layers, self.config.num_hidden_layers))
        if self.files.architecture in ("gemma4", "llama4", "step35"):
            self.unread.discard("rope_freqs.weight")  # which is in the configuration
        # For the tokens of images, which transformers' language model has no means to tell apart.
        self.unread = {name for name in self.unread if ".exp_probs_b_vl." not in name}
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        if self.config.tie_word_embeddings:
            del shapes["lm_head.weight"]
        stored_name = name_map(model, self.files)
        tensors = {name: _decay(model, name) or self.reader(name, shape, stored_name) for name, shape in shapes.items()}
        refuse_unused(self.config, self.unread)
        return tensors

    def take(self, stored: str, shape: tuple[int, ...]) -> LazyTensor:
        found = self.files.shapes.get(stored)
        # The converter drops and adds axes of length 1, and cuts some vectors into groups.
        fits = found is not None and (
            math.prod(found) == shape[0] if len(shape) == 1 else _squeezed(found) == _squeezed(shape)
        )
        if not fits:
            raise ValueError(f"the file must have a tensor {stored} of shape {shape}, but has {found or 'none'}")
        self.unread.discard(stored)
        module, _, kind = stored.rpartition(".")
        if kind == "weight" and not module.endswith(".ffn_gate_inp"):
            # The values include the first, and the second is for rounding activations.
            self.unread -= {f"{module}.scale", f"{module}.input_scale"}
        tensor = lazy_tensor(self.files, stored)
        return tensor if found == shape else _computed(tensor, lambda values: values.view(shape))

    def reader(self, name: str, shape: tuple[int, ...], stored_name: Callable[[str], str]) -> LazyTensor:
        config, architecture = self.config, self.files.architecture
        layer = "blk." + "".join(re.findall(r"\blayers\.(\d+)\.", name))
        if name.endswith(".per_expert_scale"):  # the experts have it, as the scales of down
            return LazyTensor(lambda: torch.ones(shape))
        if name.endswith((".shared_mlp.input_linear.weight", ".gate_up_proj.weight")):
            gate, up = (f"{layer}.ffn_{part}{'_shexp' * ('.shared_' in name)}.weight" for part in ("gate", "up"))
            if gate not in self.files.shapes:
                return self.take(up, shape)
            return _joined(*(self.take(part, (shape[0] // 2, shape[1])) for part in (gate, up)))
        if name.endswith(".self_attn.conv1d.weight"):
            parts = [self.take(f"{layer}.ssm_conv1d_{part}.weight", (shape[0] // 3, *shape[1:])) for part in "qkv"]
            return LazyTensor(lambda: torch.cat([part.read() for part in parts]))
        if name.endswith(".in_proj_qkvz.weight") and f"{layer}.attn_qkv.weight" in self.files.shapes:
            return self.delta_net_input(layer, shape)
        if name.endswith(".kv_b_proj.weight") and f"{layer}.attn_k_b.weight" in self.files.shapes:
            return self.latent_keys_and_values(layer, shape)
        stored = stored_name(name)
        if name.endswith(".tid2eid"):
            self.unread.discard(stored)
            return LazyTensor(lambda: torch.tensor(self.files._outline(int(layer[4:]))[1]["token_experts"]).long())
        if name.endswith(".o_a_proj.weight") and len(groups := self.files.shapes.get(stored, ())) == 3:
            return _computed(self.take(stored, groups), lambda values: values.flatten(0, 1))
        tensor = self.take(stored, shape)
        if name.endswith(".A_log"):
            tensor = _computed(tensor, lambda values: (values if architecture == "bailingmoe3" else -values).log())
        if name.endswith(".rotary_emb.alpha"):
            return _computed(tensor, lambda values: -values.log())
        if architecture == "dots3note" and name.endswith("_a_layernorm.weight"):  # the file has this factor in them
            return _computed(tensor, lambda values: values / math.sqrt(config.hidden_size / shape[0]))
        if architecture in _ONE_ADDED and name.endswith("norm.weight") and ".linear_attn." not in name:
            return _computed(tensor, lambda values: values - 1)
        if architecture in _INTERLEAVED and re.search(r"\.attn_[qk]\.", stored):
            return tensor.with_rows(np.arange(shape[0]).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel())
        if architecture == "qwen35moe" and ".linear_attn." in name and not name.endswith(".norm.weight"):
            return self.with_value_heads_grouped(tensor, name, shape)
        return tensor

    def latent_keys_and_values(self, layer: str, shape: tuple[int, ...]) -> LazyTensor:
        """Newer files have them apart, with the keys transposed."""
        self.unread.discard(f"{layer}.attn_kv_b.weight")
        heads, rank, key_size = (*self.files.shapes[f"{layer}.attn_k_b.weight"], 1, 1)[:3]
        keys = self.take(f"{layer}.attn_k_b.weight", (heads, shape[1], key_size))
        values = self.take(f"{layer}.attn_v_b.weight", (heads, shape[0] // heads - key_size, rank))
        return LazyTensor(lambda: torch.cat((keys.read().mT, values.read()), 1).view(shape))

    def delta_net_input(self, layer: str, shape: tuple[int, ...]) -> LazyTensor:
        """The file has all queries, keys, values and gates in turn. transformers has them by key head."""
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        both = _joined(
            self.take(f"{layer}.attn_qkv.weight", (2 * keys + values, shape[1])),
            self.take(f"{layer}.attn_gate.weight", (values, shape[1])),
        )
        parts = np.split(np.arange(shape[0]), np.cumsum([keys, keys, values]))
        return both.with_rows(np.hstack([part.reshape(config.linear_num_key_heads, -1) for part in parts]).ravel())

    def with_value_heads_grouped(self, tensor: LazyTensor, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """The file has each key head's first value head, then each one's second. transformers has them by key head."""
        key_heads, heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        size = 1 if shape[0] == heads else self.config.linear_value_head_dim
        order = np.arange(heads * size).reshape(-1, key_heads, size).swapaxes(0, 1).ravel()
        if name.endswith(".out_proj.weight"):
            return _with_columns(tensor, order)
        before = shape[0] - len(order)  # queries and keys
        return tensor.with_rows(np.concatenate([np.arange(before), before + order]))


def _decay(model: transformers.PreTrainedModel, name: str) -> LazyTensor | None:
    """MiniMax-01 has these constants in its state_dict, and llama.cpp works them out as it runs."""
    parent, _, key = name.rpartition(".")
    if key not in (keys := ("slope_rate", "query_decay", "key_decay", "diagonal_decay")):
        return None
    attention = model.get_submodule(parent)
    slopes = attention.get_slope_rate()
    return LazyTensor(lambda: (slopes, *attention.decay_factors(slopes))[keys.index(key)])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _computed(tensor: LazyTensor, function: Callable[[torch.Tensor], torch.Tensor]) -> LazyTensor:
    return LazyTensor(lambda: function(tensor.read()))


def _with_columns(tensor: LazyTensor, columns: Array) -> LazyTensor:
    """Blocks span columns, so a quantized matrix keeps its own order, and takes its input in that."""

    def matrix() -> Matrix:
        assert tensor.matrix is not None
        return tensor.matrix()._replace(order=np.argsort(columns).astype(np.int32))

    return LazyTensor(lambda: tensor.read()[:, torch.as_tensor(columns)], tensor.matrix and matrix, tensor.type)


def _joined(top: LazyTensor, bottom: LazyTensor) -> LazyTensor:
    """One matrix above another. They stay quantized if they have one type, and no scales beside their blocks."""

    def matrix() -> Matrix:
        assert top.matrix is not None and bottom.matrix is not None
        first, second = top.matrix().weights, bottom.matrix().weights
        return Matrix(dataclasses.replace(first, blocks=np.concatenate((first.blocks, second.blocks))))

    alike = top.type == bottom.type and all(part.matrix and part.matrix().scale == 1 for part in (top, bottom))
    return LazyTensor(lambda: torch.cat((top.read(), bottom.read())), matrix if alike else None, top.type)
