// Recognizes the expert block in llama.cpp's graphs:
//
//     product    = MUL_MAT_ID(stack, x, ids), then perhaps ADD_ID(bias)
//     gate, up   = a product each, or views of the halves of one
//     activation = a GLU of gate and up, perhaps clamped; or a function of up alone
//     block      = the product of the activation, perhaps times the routing weights, summed over views of its slots
#pragma once

#include <optional>
#include <vector>

#include "storage.hpp"

namespace moeblas::ggml {

bool is_product(const Tensor& node);
// Whether the node could be a step of the sum over slots. With one slot, that is a copy.
bool is_sum(const Tensor& node);
// Whether the node computes nothing, as a view does.
bool is_idle(const Tensor& node);

// Whether the plug-in wants the node: a product that it can run, or a step from one towards the end of its block.
bool claims(const Tensor& node);

struct Product {
    Rows rows;  // no stack if the experts have no such matrix
    const Tensor *x, *ids, *bias;
};

struct Block {
    Product gate, up, down;
    moeblas_activation activation;
    float limit, alpha;
    const Tensor* routing_weights;
    int32_t top_k;
    // Every node that the fused call replaces.
    std::vector<const Tensor*> nodes;
};

// The block whose output is the graph's node `last`, if one call can stand for it: its nodes follow one another from
// `first` on, and nothing else needs what they compute on the way.
std::optional<Block> fusable_block(const Graph& graph, int first, int last);

}  // namespace moeblas::ggml
