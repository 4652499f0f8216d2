#include "patterns.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>

#include "host.hpp"

namespace moeblas::ggml {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is(const Tensor* node, Names names) {
    return node != nullptr && std::ranges::count(names, std::string_view(host().op_name(node))) != 0;
}

float parameter(const Tensor& node, int index) { return std::bit_cast<float>(node.parameters[index]); }

bool has_dense_rows(const Tensor& tensor, moeblas_type type) { return tensor.type == type && tensor.stride[0] == 4; }

struct Function {
    std::string_view name;
    moeblas_activation activation;
    bool gated;
};
constexpr std::array<Function, 9> kFunctions = {{
    {"SWIGLU", MOEBLAS_SILU, true},
    {"SWIGLU_OAI", MOEBLAS_SWIGLU_OAI, true},
    {"GEGLU", MOEBLAS_GELU_TANH, true},
    {"GEGLU_ERF", MOEBLAS_GELU, true},
    {"REGLU", MOEBLAS_RELU, true},
    {"SILU", MOEBLAS_SILU, false},
    {"GELU", MOEBLAS_GELU_TANH, false},
    {"GELU_ERF", MOEBLAS_GELU, false},
    {"RELU", MOEBLAS_RELU, false},
}};

const Function* function_of(const Tensor& node) {
    const auto* found = std::ranges::find(kFunctions, std::string_view(host().op_name(&node)), &Function::name);
    return found != kFunctions.end() ? found : nullptr;
}

bool can_run_product(const Tensor& node) {
    const Tensor& stack = *node.source[0];
    const Tensor& x = *node.source[1];
    const Tensor& ids = *node.source[2];
    if (stack.buffer == nullptr || !is_expert_stack(stack)) return false;
    const bool within_reach =
        stack.buffer->type == own_buffer_type() ||
        (stays_in_host_buffers() && host().is_host_memory(stack.buffer->type) && ids.extent[1] >= kLeastSharedBatch &&
         (!shares_with_gpu() || ids.extent[1] < host().gpu_batch));
    return within_reach && has_dense_rows(x, MOEBLAS_F32) && has_dense_rows(ids, MOEBLAS_I32) &&
           (x.extent[1] == 1 || x.extent[1] == ids.extent[0]);
}

// Claiming every MUL and ADD instead would drag in the norms and the residual.
bool is_within_block(const Tensor* node) {
    if (node == nullptr) return false;
    if (is_product(*node)) return can_run_product(*node);
    return (is(node, {"ADD_ID", "VIEW", "MUL", "CLAMP", "SQR"}) || function_of(*node) != nullptr) &&
           is_within_block(node->source[0]);
}

bool is_slot(const Tensor* node) { return is(node, {"VIEW"}) && is_within_block(node); }

// Reads a block from its output backwards. Each step notes the nodes that it takes, and says whether they matched.
class Parser {
public:
    std::optional<Block> parse(const Tensor* output) {
        const Tensor* node = sum_of_slots(output);
        if (node == nullptr) return std::nullopt;
        if (take(node, {"MUL"})) {
            block_.routing_weights = node->source[1];
            node = node->source[0];
        }
        if (product(node, block_.down) && activation(block_.down.x) && is_consistent(*output)) return std::move(block_);
        return std::nullopt;
    }

private:
    bool take(const Tensor* node, Names names) {
        if (!is(node, names)) return false;
        if (std::ranges::count(block_.nodes, node) == 0) block_.nodes.push_back(node);
        return true;
    }

    // The [H, R, T] tensor whose first slots are summed. While llama.cpp warms up, those are not all of them.
    const Tensor* sum_of_slots(const Tensor* node) {
        std::vector<const Tensor*> views;
        if (take(node, {"CONT"})) node = node->source[0];
        for (; take(node, {"ADD"}); node = node->source[0]) views.push_back(node->source[1]);
        views.push_back(node);
        const Tensor* all = node->source[0];
        for (size_t slot = views.size(); const Tensor* view : views) {
            if (!take(view, {"VIEW"}) || view->source[0] != all || view->view_offset != --slot * all->stride[1] ||
                view->extent != std::array<int64_t, 4>{all->extent[0], all->extent[2], 1, 1} ||
                view->stride[1] != all->stride[2]) {
                return nullptr;
            }
        }
        block_.top_k = static_cast<int32_t>(views.size());
        return all;
    }

    bool product(const Tensor* node, Product& found) {
        const Tensor* view = take(node, {"VIEW"}) ? std::exchange(node, node->source[0]) : nullptr;
        const Tensor* biased = take(node, {"ADD_ID"}) ? std::exchange(node, node->source[0]) : nullptr;
        if (!take(node, {"MUL_MAT_ID"})) return false;
        found = {{node->source[0], 0, node->extent[0]},
                 node->source[1],
                 node->source[2],
                 biased != nullptr ? biased->source[1] : nullptr};
        if (biased != nullptr && (biased->source[2] != found.ids || !has_dense_rows(*found.bias, MOEBLAS_F32) ||
                                  found.bias->extent[1] != found.rows.stack->extent[2])) {
            return false;
        }
        if (view == nullptr) return true;
        found.rows.first = static_cast<int64_t>(view->view_offset / sizeof(float));
        found.rows.count = view->extent[0];
        return found.rows.first + found.rows.count <= node->extent[0] && view->extent[1] == node->extent[1] &&
               view->extent[2] == node->extent[2] && view->stride[1] == node->stride[1] &&
               view->stride[2] == node->stride[2];
    }

    // CLAMP(gate, -infinity, L) and CLAMP(up, -L, L)
    bool clamps(const Tensor* gate, const Tensor* up) {
        if (!take(gate, {"CLAMP"}) || !take(up, {"CLAMP"})) return false;
        block_.limit = parameter(*up, 1);
        return block_.limit > 0 && parameter(*up, 0) == -block_.limit && parameter(*gate, 0) == -INFINITY &&
               parameter(*gate, 1) == block_.limit;
    }

    bool activation(const Tensor* node) {
        const Tensor* first = node->source[0];
        const Tensor* second = node->source[1];
        if (take(node, {"MUL"})) {
            block_.activation = MOEBLAS_SILU_CLAMP_AFTER;
            return clamps(first, second) && take(first->source[0], {"SILU"}) &&
                   product(first->source[0]->source[0], block_.gate) && product(second->source[0], block_.up);
        }
        if (take(node, {"SQR"})) {
            block_.activation = MOEBLAS_RELU_SQUARED;
            return take(first, {"RELU"}) && product(first->source[0], block_.up);
        }
        const Function* function = function_of(*node);
        if (function == nullptr || !take(node, {function->name})) return false;
        block_.activation = function->activation;
        if (!function->gated) return product(first, block_.up);
        if (function->activation == MOEBLAS_SWIGLU_OAI) {
            block_.alpha = parameter(*node, 2);
            block_.limit = parameter(*node, 3);
            // To moeblas, 0 would mean the usual value.
            if (block_.alpha == 0 || !(block_.limit > 0)) return false;
        }
        if (function->activation == MOEBLAS_SILU && is(first, {"CLAMP"})) {
            block_.activation = MOEBLAS_SILU_CLAMP_BEFORE;
            return clamps(first, second) && product(first->source[0], block_.gate) &&
                   product(second->source[0], block_.up);
        }
        return product(first, block_.gate) && product(second, block_.up);
    }

    bool is_consistent(const Tensor& output) const {
        const Product& gate = block_.gate;
        const Product& up = block_.up;
        const Product& down = block_.down;
        const Tensor* weights = block_.routing_weights;
        const int64_t experts = up.rows.stack->extent[2];
        const bool gate_fits =
            gate.rows.stack == nullptr || (gate.x == up.x && gate.ids == up.ids && gate.rows.count == up.rows.count &&
                                           gate.rows.stack->extent[2] == experts);
        const bool weights_fit =
            weights == nullptr ||
            (weights->type == MOEBLAS_F32 && weights->stride[1] == sizeof(float) &&
             weights->extent == std::array<int64_t, 4>{1, up.ids->extent[0], up.ids->extent[1], 1});
        return gate_fits && weights_fit && down.ids == up.ids && down.rows.stack->extent[2] == experts &&
               up.x->extent[1] == 1 && up.x->extent[0] == output.extent[0] && down.rows.count == output.extent[0] &&
               has_dense_rows(output, MOEBLAS_F32) &&
               block_.top_k <= std::min<int64_t>(MOEBLAS_MAX_TOP_K, up.ids->extent[0]);
    }

    Block block_{};
};

// -1 if the graph does not know the node.
int uses_in_whole_graph(const Graph& graph, const Tensor* node) {
    const size_t home = reinterpret_cast<uintptr_t>(node) >> 4;
    for (size_t step = 0; graph.use_counts != nullptr && step < graph.slots; ++step) {
        const size_t slot = (home + step) % graph.slots;
        if ((graph.slot_is_used[slot / 32] >> slot % 32 & 1) == 0) break;
        if (graph.keys[slot] == node) return graph.use_counts[slot];
    }
    return -1;
}

}  // namespace

bool is_product(const Tensor& node) { return is(&node, {"MUL_MAT_ID"}); }

bool is_sum(const Tensor& node) { return is(&node, {"ADD", "CONT"}); }

bool is_idle(const Tensor& node) { return is(&node, {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}); }

bool claims(const Tensor& node) {
    if (is(&node, {"ADD"})) return is_slot(node.source[1]);
    if (is(&node, {"CONT"})) return is_slot(node.source[0]);
    return is_idle(node) || is_within_block(&node);
}

std::optional<Block> fusable_block(const Graph& graph, int first, int last) {
    const Tensor* output = graph.nodes[last];
    std::optional<Block> block = Parser().parse(output);
    if (!block) return std::nullopt;
    size_t seen = 0;
    for (const Tensor* node : std::span(graph.nodes + first, graph.nodes + last + 1)) {
        const bool belongs = std::ranges::count(block->nodes, node) != 0;
        if (!belongs && !is_idle(*node)) return std::nullopt;
        seen += belongs ? 1 : 0;
        if (!belongs || node == output) continue;
        int64_t uses = 0;
        for (const Tensor* user : block->nodes) uses += std::ranges::count(user->source, node);
        if ((node->flags & kIsOutput) != 0 || uses != uses_in_whole_graph(graph, node)) return std::nullopt;
    }
    return seen == block->nodes.size() ? block : std::nullopt;
}

}  // namespace moeblas::ggml
