#include "patterns.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "host.hpp"

namespace moeblas::ggml {
namespace {

bool has_dense_rows(const Tensor& tensor, moeblas_type type) { return tensor.type == type && tensor.stride[0] == 4; }

struct Function {
    std::string_view name;
    moeblas_activation activation;
    bool gated;
};
constexpr std::array<Function, 10> kFunctions = {{
    {"SWIGLU", MOEBLAS_SILU, true},
    {"SWIGLU_OAI", MOEBLAS_SWIGLU_OAI, true},
    {"SWIGLU_CLAMP", MOEBLAS_SILU_CLAMP_BEFORE, true},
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

const moeblas_type_info* weight_type_of(const Tensor& tensor) {
    static const std::vector<moeblas_type_info> types = weight_types();
    const auto found = std::ranges::find(types, tensor.type, &moeblas_type_info::type);
    return found != types.end() ? &*found : nullptr;
}

// Whether the rows, of however many axes, are those of one matrix.
bool is_matrix(const Tensor& x) {
    size_t step = x.stride[token_axis(x)];
    if (step < x.extent[0] * sizeof(float) || step % sizeof(float) != 0) return false;
    for (int axis = 1; axis < 4; ++axis) {
        if (x.extent[axis] > 1 && x.stride[axis] != step) return false;
        step *= x.extent[axis];
    }
    return true;
}

bool is_taken(const Tensor* node, Takes takes) { return node != nullptr && is_product(*node) && takes(*node); }

// From the largest value in a row to a power of two. See Parser::cancel_rescaling.
bool is_rescaling_step(const Tensor* node) {
    return is(node, {"ABS", "POOL_1D", "SCALE", "LOG", "CEIL", "CLAMP", "EXP"});
}

// Claiming every MUL and ADD instead would drag in the norms and the residual.
bool is_among_experts(const Tensor* node, Takes takes) {
    if (node == nullptr) return false;
    if (is(node, {"MUL_MAT_ID"})) return is_taken(node, takes);
    return (is(node, {"ADD_ID", "VIEW", "MUL", "DIV", "SQR", "TANH", "SIGMOID"}) || is_rescaling_step(node) ||
            function_of(*node) != nullptr) &&
           is_among_experts(node->source[0], takes);
}

// Reads a block from its output backwards. Each step notes the nodes that it takes, and says whether they matched.
class Parser {
public:
    Parser(Takes takes, bool dense) : takes_(takes), dense_(dense) {}

    std::optional<Block> parse(const Tensor* output) {
        const Tensor* node = dense_ ? output : sum_of_slots(output);
        if (node == nullptr) return std::nullopt;
        if (!dense_ && !is_scaled(node) && take(node, {"MUL"})) {
            block_.routing_weights = node->source[1];
            node = node->source[0];
        }
        if (product(node, block_.down) && activation(block_.down.x) && is_consistent(*output)) return block_;
        return std::nullopt;
    }

    // Every node that the fused call replaces.
    const std::vector<const Tensor*>& nodes() const { return nodes_; }

private:
    bool take(const Tensor* node, Names names) {
        if (!is(node, names)) return false;
        if (std::ranges::count(nodes_, node) == 0) nodes_.push_back(node);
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

    static bool is_scaled(const Tensor* node) {
        return is(node, {"MUL"}) && scales_gathered_by(*node->source[1]) != nullptr;
    }

    // For some models, llama.cpp divides down's input by a power of two and multiplies the result by it again, to keep
    // its f16 sums in range. Ours are in f32, so both steps are left out.
    bool cancel_rescaling(const Tensor* factor, const Tensor*& x) {
        if (!take(x, {"DIV"}) || x->source[1] != factor) return false;
        x = x->source[0];
        for (; factor != x && is_rescaling_step(factor); factor = factor->source[0]) nodes_.push_back(factor);
        return factor == x;
    }

    bool take_scales(const Tensor* gathered, Product& found) {
        found.scales = scales_gathered_by(*gathered);
        return gathered->source[1] == found.ids && found.scales->extent[0] == found.rows.stack->extent[2] &&
               take(gathered, {"GET_ROWS"}) && take(gathered->source[0], {"REPEAT"}) &&
               take(gathered->source[0]->source[0], {"RESHAPE"});
    }

    bool product(const Tensor* node, Product& found) {
        const Tensor* view = take(node, {"VIEW"}) ? std::exchange(node, node->source[0]) : nullptr;
        const Tensor* biased = take(node, {"ADD_ID"}) ? std::exchange(node, node->source[0]) : nullptr;
        const auto take_factor = [&](bool is_wanted) {
            return is_wanted && !dense_ && take(node, {"MUL"}) ? std::exchange(node, node->source[0])->source[1]
                                                               : nullptr;
        };
        const Tensor* factor = take_factor(is(node->source[1], {"EXP"}));
        const Tensor* scales = take_factor(is_scaled(node));
        if (!take(node, {dense_ ? "MUL_MAT" : "MUL_MAT_ID"}) || !is_taken(node, takes_)) return false;
        if (dense_ && (view != nullptr || biased != nullptr)) return false;
        if (precision_of(*node) != MOEBLAS_PRECISION_AUTO) block_.precision = precision_of(*node);
        found = {{node->source[0], 0, node->extent[0]},
                 node->source[1],
                 node->source[2],
                 biased != nullptr ? biased->source[1] : nullptr};
        if (factor != nullptr && !cancel_rescaling(factor, found.x)) return false;
        if (scales != nullptr && !take_scales(scales, found)) return false;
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

    // L * TANH(x / L). It leaves x in `node`, and returns L, or 0 if the steps are others.
    float soft_cap(const Tensor*& node) {
        const Tensor* outer = node;
        if (!take(outer, {"SCALE"}) || !take(outer->source[0], {"TANH"})) return 0;
        const Tensor* inner = outer->source[0]->source[0];
        if (!take(inner, {"SCALE"})) return 0;
        node = inner->source[0];
        const float limit = parameter(*outer, 0);
        const bool fits = std::isnormal(limit) && limit > 0 && parameter(*inner, 0) == 1 / limit &&
                          parameter(*inner, 1) == 0 && parameter(*outer, 1) == 0;
        return fits ? limit : 0;
    }

    // soft_cap(gate) * SIGMOID(gate), and up, perhaps with a cap of its own
    bool situ(const Tensor* gated, const Tensor* up) {
        block_.activation = MOEBLAS_SITU;
        const Tensor *gate = gated->source[0], *sigmoid = gated->source[1];
        block_.limit = soft_cap(gate);
        if (block_.limit == 0 || !take(sigmoid, {"SIGMOID"}) || sigmoid->source[0] != gate) return false;
        const bool is_capped = is(up, {"SCALE"});
        if (is_capped) block_.alpha = soft_cap(up);
        return (!is_capped || block_.alpha != 0) && product(gate, block_.gate) && product(up, block_.up);
    }

    bool activation(const Tensor* node) {
        const Tensor* first = node->source[0];
        const Tensor* second = node->source[1];
        if (take(node, {"MUL"})) {
            if (take(first, {"MUL"})) return situ(first, second);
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
        if (function->activation == MOEBLAS_SILU_CLAMP_BEFORE) {
            block_.limit = parameter(*node, 3);
            if (!(block_.limit > 0)) return false;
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
        const bool returns_to_width = up.x->extent[0] == output.extent[0] && down.rows.count == output.extent[0];
        if (!gate_fits || !returns_to_width || !has_dense_rows(output, MOEBLAS_F32)) return false;
        if (dense_) return true;
        const bool weights_fit =
            weights == nullptr ||
            (weights->type == MOEBLAS_F32 && weights->stride[1] == sizeof(float) &&
             weights->extent == std::array<int64_t, 4>{1, up.ids->extent[0], up.ids->extent[1], 1});
        return weights_fit && down.ids == up.ids && down.rows.stack->extent[2] == experts && up.x->extent[1] == 1 &&
               block_.top_k <= std::min<int64_t>(MOEBLAS_MAX_TOP_K, up.ids->extent[0]);
    }

    Takes takes_;
    bool dense_;
    Block block_{.top_k = 1};
    std::vector<const Tensor*> nodes_;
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

// The block whose output is the node `last`, if its nodes follow one another from `first` on.
std::optional<Block> fusable_block(const Graph& graph, int first, int last, Takes takes) {
    const Tensor* output = graph.nodes[last];
    Parser parser(takes, is_dense(*graph.nodes[first]));
    const std::optional<Block> block = needs_computing(*output) ? parser.parse(output) : std::nullopt;
    if (!block) return std::nullopt;
    size_t seen = 0;
    for (const Tensor* node : std::span(graph.nodes + first, graph.nodes + last + 1)) {
        const bool belongs = std::ranges::count(parser.nodes(), node) != 0;
        if (!belongs && !is_idle(*node)) return std::nullopt;
        seen += belongs ? 1 : 0;
        if (belongs && node != output && !is_used_only_by(graph, node, parser.nodes())) return std::nullopt;
    }
    return seen == parser.nodes().size() ? block : std::nullopt;
}

// Where a dense block that starts at `first` would end: at the next product of another input.
int end_of_dense_block(const Graph& graph, int first) {
    int last = first + 1;
    while (last < graph.node_count &&
           (!is(graph.nodes[last], {"MUL_MAT"}) || graph.nodes[last]->source[1] == graph.nodes[first]->source[1])) {
        ++last;
    }
    return last;
}

// Where a block of experts would end: with the first sum that follows. With one slot, that is a copy.
int end_of_expert_block(const Graph& graph, int first) {
    const auto is_sum = [&](int at) { return is(graph.nodes[at], {"ADD", "CONT"}); };
    int last = first;
    while (last < graph.node_count && !is_sum(last)) ++last;
    for (int next = last + 1; next < graph.node_count; ++next) {
        const auto& [sum, term] = std::pair(graph.nodes[next]->source[0], graph.nodes[next]->source[1]);
        if (is_sum(next) && sum == graph.nodes[last] && is(term, {"VIEW"}) && is(sum->source[1], {"VIEW"}) &&
            term->source[0] == sum->source[1]->source[0]) {
            last = next;
        } else if (!is_idle(*graph.nodes[next])) {
            break;
        }
    }
    return last;
}

// Takes in an ADD that follows, which saves a launch: a residual, a shared expert's result or a bias.
void extend_by_sum(const Graph& graph, Match& match) {
    int next = match.end;
    while (next < graph.node_count && is_idle(*graph.nodes[next])) ++next;
    if (next == graph.node_count || !is(graph.nodes[next], {"ADD"})) return;
    const Tensor &sum = *graph.nodes[next], &result = *match.output;
    if (std::ranges::count(sum.source, &result) != 1 || (result.flags & kIsOutput) != 0 ||
        uses_in_whole_graph(graph, &result) != 1 || !needs_computing(sum) || sum.type != MOEBLAS_F32 ||
        sum.extent != result.extent || sum.stride != result.stride) {
        return;
    }
    const Tensor& addend = *sum.source[sum.source[0] == &result ? 1 : 0];
    const bool fits = match.block ? addend.extent == sum.extent
                                  : is_dense(result) && addend.extent[0] == sum.extent[0] && rows_in(addend) == 1;
    if (!fits || !has_dense_rows(addend, MOEBLAS_F32) || !is_matrix(addend)) return;
    match.end = next + 1;
    match.output = &sum;
    match.addend = &addend;
}

}  // namespace

bool is(const Tensor* node, Names names) {
    return node != nullptr && std::ranges::count(names, std::string_view(host().op_name(node))) != 0;
}

bool is_used_only_by(const Graph& graph, const Tensor* node, std::span<const Tensor* const> users) {
    int64_t uses = 0;
    for (const Tensor* user : users) uses += std::ranges::count(user->source, node);
    return (node->flags & kIsOutput) == 0 && uses == uses_in_whole_graph(graph, node);
}

bool is_weight_stack(const Tensor& tensor) {
    const moeblas_type_info* type = weight_type_of(tensor);
    const auto [columns, rows, experts, stacks] = tensor.extent;
    return type != nullptr && columns % type->columns_multiple == 0 && tensor.viewed == nullptr && stacks == 1 &&
           std::min({columns, rows, experts}) > 0 && std::max(columns, rows) <= MOEBLAS_MAX_WIDTH &&
           experts <= MOEBLAS_MAX_EXPERTS &&
           tensor.stride[1] == static_cast<size_t>(columns / type->block_values * type->block_bytes) &&
           tensor.stride[2] == rows * tensor.stride[1];
}

bool is_quantized(const Tensor& weights) {
    const moeblas_type_info* type = weight_type_of(weights);
    return type != nullptr && type->columns_multiple > 1;
}

bool is_idle(const Tensor& node) { return is(&node, {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}); }

bool needs_computing(const Tensor& node) {
    return (node.flags & kIsComputed) != 0 && std::ranges::count(node.extent, 0) == 0 && !is_idle(node);
}

bool is_product(const Tensor& node) {
    if (!is(&node, {"MUL_MAT", "MUL_MAT_ID"})) return false;
    const Tensor& stack = *node.source[0];
    const Tensor& x = *node.source[1];
    if (stack.buffer == nullptr || !is_weight_stack(stack) || !has_dense_rows(x, MOEBLAS_F32)) return false;
    if (is_dense(node)) return stack.extent[2] == 1 && is_quantized(stack) && is_matrix(x);
    const Tensor& ids = *node.source[2];
    return has_dense_rows(ids, MOEBLAS_I32) && (x.extent[1] == 1 || x.extent[1] == ids.extent[0]);
}

int64_t tokens_of(const Tensor& product) { return is_dense(product) ? rows_in(product) : product.extent[2]; }

int token_axis(const Tensor& tensor) { return tensor.extent[1] > 1 ? 1 : tensor.extent[2] > 1 ? 2 : 3; }

// Sums are always in f32, which meets any request for them.
moeblas_precision precision_of(const Tensor& product) {
    const int32_t request = product.parameters[kInputPrecisionParameter];
    return request > 0 && request < kInt8Precision ? MOEBLAS_PRECISION_F32 : MOEBLAS_PRECISION_AUTO;
}

const Tensor* scales_gathered_by(const Tensor& node) {
    const Tensor* repeated = node.source[0];
    if (!is(&node, {"GET_ROWS"}) || !is(repeated, {"REPEAT"}) || !is(repeated->source[0], {"RESHAPE"})) return nullptr;
    const Tensor &column = *repeated->source[0], &scales = *column.source[0];
    const bool is_list = has_dense_rows(scales, MOEBLAS_F32) && rows_in(scales) == 1 && is(&scales, {"NONE"});
    return is_list && column.extent[1] == scales.extent[0] && repeated->extent[0] == 1 &&
                   repeated->extent[1] == scales.extent[0]
               ? &scales
               : nullptr;
}

bool may_be_in_block(const Tensor& node, Takes takes) {
    const auto is_slot = [&](const Tensor* view) { return is(view, {"VIEW"}) && is_among_experts(view, takes); };
    if (is(&node, {"ADD"})) return is_slot(node.source[1]);
    if (is(&node, {"CONT"})) return is_slot(node.source[0]);
    const Function* function = function_of(node);
    if (function != nullptr && function->gated && is_taken(node.source[0], takes) && is_taken(node.source[1], takes))
        return true;
    return is_taken(&node, takes) || is_among_experts(&node, takes);
}

std::vector<Match> find_matches(const Graph& graph, Takes takes) {
    std::vector<Match> matches;
    for (int first = 0; first < graph.node_count; ++first) {
        const Tensor& node = *graph.nodes[first];
        if (!is_taken(&node, takes) || !needs_computing(node)) continue;
        const int last = is_dense(node) ? end_of_dense_block(graph, first) : end_of_expert_block(graph, first);
        const std::optional<Block> block =
            last < graph.node_count ? fusable_block(graph, first, last, takes) : std::nullopt;
        matches.push_back({first, (block ? last : first) + 1, block, graph.nodes[block ? last : first]});
        extend_by_sum(graph, matches.back());
        first = matches.back().end - 1;
    }
    return matches;
}

void gather_products(Graph& graph, Takes takes) {
    const Tensor* x = nullptr;  // of the last match, if that is a dense product
    int end = 0;
    for (const Match& match : find_matches(graph, takes)) {
        const Tensor& node = *graph.nodes[match.first];
        const std::span between(graph.nodes + end, graph.nodes + match.first);
        const int length = match.end - match.first;
        const bool is_single = !match.block && is_dense(node);
        const bool needs_only_x = length == 1 || (length == 2 && is(match.addend, {"NONE"}));
        const auto changes_input = [&](const Tensor* other) {
            return !is_idle(*other) && other->viewed != nullptr &&
                   (other->viewed == &whole_of(*x) || other->viewed == match.addend);
        };
        if (is_single && node.source[1] == x && needs_only_x && std::ranges::none_of(between, changes_input)) {
            std::rotate(graph.nodes + end, graph.nodes + match.first, graph.nodes + match.end);
            end += length;
        } else {
            x = is_single ? node.source[1] : nullptr;
            end = match.end;
        }
    }
}

}  // namespace moeblas::ggml
