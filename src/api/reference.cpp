// The calls of moeblas/reference.h.
#include "reference/reference.hpp"

#include <algorithm>

#include "api/checks.hpp"
#include "api/guard.hpp"

using namespace moeblas::impl;

moeblas_status moeblas_reference_dequantize(const moeblas_tensor* tensor, float* values, int64_t count) {
    return guard(__func__, [&] {
        const StoredTensor stored = checked_tensor(tensor, "tensor");
        const int64_t size = stored.shape.experts * stored.shape.rows * stored.shape.columns;
        require(count == size, "count must be the tensor's {} values, but is {}", size, count);
        reference::dequantize(stored, &deref(values, "values"));
    });
}

moeblas_status moeblas_reference_gemm(const moeblas_reference_gemm_args* args) {
    return guard(__func__, [&] {
        const auto given = read_struct(args, "args");
        const StoredTensor weights = checked_tensor(given.weights, "weights");
        require(weights.shape.experts == 1, "weights must hold one expert, but holds {}", weights.shape.experts);
        check_tokens(given.tokens, checked_max_tokens(0, 1));
        if (given.tokens == 0) return;
        const float* x = &deref(given.x, "x");
        double* y = &deref(given.y, "y");
        const bool transposed = given.transposed != 0;
        require(!transposed || given.bias == nullptr, "bias must be left out: the product is transposed");
        const std::vector<double> wide(x, x + given.tokens * (transposed ? weights.shape.rows : weights.shape.columns));
        std::ranges::copy(transposed ? reference::transposed_product(weights, wide)
                                     : reference::product(weights, 0, wide, given.bias),
                          y);
    });
}

moeblas_status moeblas_reference_route(const moeblas_route_desc* desc, const moeblas_reference_route_args* args) {
    return guard(__func__, [&] {
        const auto router = read_struct(desc, "desc");
        const auto given = read_struct(args, "args");
        check_tokens(given.tokens, checked_max_tokens(0, checked_router(router).top_k));
        if (given.tokens == 0) return;
        const float* logits = &deref(given.logits, "logits");
        int32_t* ids = &deref(given.ids, "ids");
        double* weights = &deref(given.weights, "weights");
        const std::vector<double> wide(logits, logits + given.tokens * router.experts);
        const reference::Routing routing = reference::route(router, wide, given.selection_bias, given.expert_scale);
        std::ranges::copy(routing.ids, ids);
        std::ranges::copy(routing.weights, weights);
        if (given.margins != nullptr) std::ranges::copy(routing.margins, given.margins);
    });
}

moeblas_status moeblas_reference_layer(const moeblas_layer_desc* desc, const moeblas_reference_layer_args* args) {
    return guard(__func__, [&] {
        const StoredLayer block = checked_layer(desc);
        const auto given = read_struct(args, "args");
        check_tokens(given.tokens, checked_max_tokens(0, block.routing.top_k));
        if (given.tokens == 0) return;
        require(given.x != nullptr && given.y != nullptr, "x and y must not be NULL");
        require(given.ids != nullptr || block.router.has_value(), "ids must not be NULL: the layer has no router");
        require(given.ids != nullptr || block.token_experts == nullptr || given.token_ids != nullptr,
                "token_ids must not be NULL: the layer has a hash_router");
        require(given.ids != nullptr || given.routing_weights == nullptr, "routing_weights must come with ids");
        reference::layer(block, given);
    });
}
