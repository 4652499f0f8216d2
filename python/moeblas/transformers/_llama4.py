"""Llama 4's block in transformers takes every token through every expert, so it has no ids to pass on."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Llama4Block(nn.Module):
    """The same parts under the same names, for experts that take ids and weights."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = block.experts, block.router, block.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        ids = torch.topk(logits, self.router.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits
