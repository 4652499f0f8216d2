// Finds the products and blocks in llama.cpp's graphs. It knows neither where the weights lie nor what runs them.
//
//     product    = MUL_MAT_ID(stack, x, ids), perhaps times each expert's scale, and then perhaps ADD_ID(bias); or, in
//                  a dense block, MUL_MAT(matrix, x)
//     gate, up   = a product each, or views of the halves of one
//     activation = a GLU of gate and up, perhaps clamped; SiTU, step by step; or a function of up alone
//     block      = the product of the activation; of experts, perhaps times the routing weights, and summed over
//                  views of its slots
//     match      = a block, perhaps plus a tensor of its shape; or a product, if dense perhaps plus one row
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "abi.hpp"
#include "moeblas/moeblas.hpp"

namespace moeblas::ggml {

using Names = std::initializer_list<std::string_view>;
// Whether there is a node, and its operation has one of these names.
bool is(const Tensor* node, Names names);
inline float parameter(const Tensor& node, int index) { return std::bit_cast<float>(node.parameters[index]); }
// Whether nothing but these nodes, in the whole graph or after it, needs the node's value.
bool is_used_only_by(const Graph& graph, const Tensor* node, std::span<const Tensor* const> users);

inline const Tensor& whole_of(const Tensor& tensor) { return tensor.viewed != nullptr ? *tensor.viewed : tensor; }

bool has_source(const Tensor& node, const auto& fits) {
    return std::ranges::any_of(node.source, [&](const Tensor* source) { return source != nullptr && fits(*source); });
}

// Whether the tensor has a type and a shape that moeblas can multiply by. A matrix is a stack of one.
bool is_weight_stack(const Tensor& tensor);
bool is_quantized(const Tensor& weights);

// Whether the node computes nothing, as a view does.
bool is_idle(const Tensor& node);
bool needs_computing(const Tensor& node);

// Whether the node is a product that moeblas has a call for: by experts, or by one quantized matrix.
bool is_product(const Tensor& node);
inline bool is_dense(const Tensor& product) { return product.source[2] == nullptr; }
inline int64_t rows_in(const Tensor& tensor) { return tensor.extent[1] * tensor.extent[2] * tensor.extent[3]; }
int64_t tokens_of(const Tensor& product);
// The axis of a product's input, or of a dense output, along which one token follows another.
int token_axis(const Tensor& tensor);
moeblas_precision precision_of(const Tensor& product);

// The f32 [E] tensor from which the node gathers a scale for each pair, or null if it does something else.
const Tensor* scales_gathered_by(const Tensor& node);

// Whether the caller runs a product. It is asked only about nodes that pass is_product.
using Takes = bool (*)(const Tensor& product);

// Whether the node is a product that is taken, or a step from one towards the end of its block.
bool may_be_in_block(const Tensor& node, Takes takes);

// The rows [first, first + count) of each expert in a stack.
struct Rows {
    const Tensor* stack = nullptr;
    int64_t first = 0, count = 0;
};

struct Product {
    Rows rows;  // no stack if the block has no such matrix
    const Tensor *x, *ids, *bias, *scales;
};

// A dense block has one expert, and no ids.
struct Block {
    Product gate, up, down;
    moeblas_activation activation;
    float limit, alpha;
    moeblas_precision precision;
    const Tensor* routing_weights;
    int32_t top_k;
};

// See routing.hpp. Its weights are its match's output.
struct Routing {
    const Tensor *matrix, *x, *bias, *selection_bias, *ids;
    moeblas_route_desc desc;
};

// The nodes [first, end) of a graph, for which one call can stand: nothing else needs what they compute on the way.
struct Match {
    int first, end;
    std::optional<Block> block;  // without this or a routing, the first node is a single product
    const Tensor *output, *addend;
    std::optional<Routing> routing;
};

// In the graph's order. The nodes between two matches are the host's.
std::vector<Match> find_matches(const Graph& graph, Takes takes);

// Moves dense products up to an earlier one of the same input, as those of K and V to that of Q, so that one call can
// run them. Only for a graph whose memory is not yet allocated.
void gather_products(Graph& graph, Takes takes);

}  // namespace moeblas::ggml
