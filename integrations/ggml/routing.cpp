#include "routing.hpp"

#include <cmath>

namespace moeblas::ggml {
namespace {

bool is_plain_leaf(const Tensor* tensor) {
    return is(tensor, {"NONE"}) && tensor->extent[2] * tensor->extent[3] == 1 &&
           (tensor->type == MOEBLAS_F32 || tensor->type == MOEBLAS_BF16) &&
           tensor->stride[1] == tensor->extent[0] * tensor->stride[0] &&
           reinterpret_cast<uintptr_t>(tensor->data) % 16 == 0;
}

// Reads a router forwards, in the order in which llama.cpp lists its nodes.
class RoutingParser {
public:
    RoutingParser(const Graph& graph, int first) : graph_(graph), first_(first), end_(first + 1) {}

    std::optional<Match> parse() {
        const Tensor* logits = graph_.nodes[first_];
        Routing routing{.matrix = logits->source[0], .x = logits->source[1]};
        routing.bias = add_row(logits);
        const Tensor* scores = logits;
        const bool is_sigmoid = advance(scores, {"SIGMOID"});
        const bool is_softplus = !is_sigmoid && advance(scores, {"SOFTPLUS"});
        if (is_softplus && !advance(scores, {"SQRT"})) return {};
        const bool is_scored = is_sigmoid || is_softplus || softmax(scores);
        routing.desc = {.experts = static_cast<int32_t>(logits->extent[0]),
                        .scoring = is_sigmoid    ? MOEBLAS_SIGMOID
                                   : is_softplus ? MOEBLAS_SQRT_SOFTPLUS
                                                 : MOEBLAS_SOFTMAX};
        const Tensor* column = scores;
        if (!advance(column, {"RESHAPE"}) || column->extent[0] != 1 || column->extent[1] != logits->extent[0])
            return {};
        routing.selection_bias = is_scored ? add_row(scores) : nullptr;
        if (advance(scores, {"RESHAPE"}) && !(is_scored && mask_groups(scores, routing.desc))) return {};
        routing.ids = scores;
        if (scores->extent != logits->extent || !top_k(routing.ids)) return {};
        const int32_t candidates = routing.desc.groups == 0
                                       ? routing.desc.experts
                                       : routing.desc.experts / routing.desc.groups * routing.desc.groups_used;
        routing.desc.top_k = static_cast<int32_t>(routing.ids->extent[0]);
        if (routing.desc.top_k > std::min<int32_t>(candidates, MOEBLAS_MAX_TOP_K)) return {};
        const Tensor* weights = column;
        if (!advance(weights, {"GET_ROWS"}) || weights->source[1] != routing.ids) return {};
        // A softmax of the chosen logits is that of all, renormalized.
        routing.desc.renormalize = advance(weights, {"RESHAPE"}) ? 1 : 0;
        if (routing.desc.renormalize != 0) {
            if (weights->extent[0] != routing.desc.top_k || !(is_scored ? divide_by_sum(weights) : softmax(weights)))
                return {};
            advance(weights, {"RESHAPE"});
        } else if (!is_scored) {
            return {};
        }
        if (advance(weights, {"SCALE"})) {
            routing.desc.scale = parameter(*weights, 0);
            if (!std::isnormal(routing.desc.scale) || parameter(*weights, 1) != 0) return {};
        }
        if (!is_private(routing.ids, weights)) return {};
        return Match{.first = first_, .end = end_, .output = weights, .routing = routing};
    }

private:
    // Takes the next node if it does this to `value`, which it then becomes.
    bool advance(const Tensor*& value, Names names) {
        const Tensor* next = end_ < graph_.node_count ? graph_.nodes[end_] : nullptr;
        if (!is(next, names) || next->source[0] != value || !(is_idle(*next) || needs_computing(*next))) return false;
        value = graph_.nodes[end_++];
        return true;
    }

    const Tensor* add_row(const Tensor*& value) {
        const Tensor* row = end_ < graph_.node_count ? graph_.nodes[end_]->source[1] : nullptr;
        const bool fits =
            is_plain_leaf(row) && row->type == MOEBLAS_F32 && row->extent[0] == value->extent[0] && row->extent[1] == 1;
        return fits && advance(value, {"ADD"}) ? row : nullptr;
    }

    // With no mask, no sinks and no scale.
    bool softmax(const Tensor*& value) {
        const Tensor* next = end_ < graph_.node_count ? graph_.nodes[end_] : nullptr;
        return is(next, {"SOFT_MAX"}) && next->source[1] == nullptr && next->source[2] == nullptr &&
               parameter(*next, 0) == 1 && advance(value, {"SOFT_MAX"});
    }

    // The indices of each row's largest values.
    bool top_k(const Tensor*& value) {
        constexpr int32_t kDescending = 1;
        if (!advance(value, {"ARGSORT"}) || value->parameters[0] != kDescending) return false;
        const Tensor& order = *value;
        return advance(value, {"VIEW"}) && value->view_offset == 0 && value->stride == order.stride &&
               std::ranges::equal(std::span(value->extent).subspan(1), std::span(order.extent).subspan(1));
    }

    // `value` is the scores as (token, group, member). It becomes a row a token again, with minus infinity for the
    // members of groups that are not used.
    bool mask_groups(const Tensor*& value, moeblas_route_desc& desc) {
        using Extent = std::array<int64_t, 4>;
        const Tensor* grouped = value;
        const auto [members, groups, tokens, unused] = grouped->extent;
        const auto reshape = [&](const Tensor*& tensor, const Extent& extent) {
            return advance(tensor, {"RESHAPE"}) && tensor->extent == extent;
        };
        const Tensor *best_two = grouped, *best = grouped;
        if (members * groups != desc.experts || unused != 1 || !reshape(best, {1, members, groups, tokens}) ||
            !top_k(best_two) || !advance(best, {"GET_ROWS"}) || best->source[1] != best_two ||
            !reshape(best, {2, groups, tokens, 1}) || !advance(best, {"SUM_ROWS"}) ||
            !reshape(best, {groups, tokens, 1, 1}) || !top_k(best)) {
            return false;
        }
        desc.groups = static_cast<int32_t>(groups);
        desc.groups_used = static_cast<int32_t>(best->extent[0]);
        const Tensor* masked = grouped;
        return advance(value, {"GET_ROWS"}) && value->source[1] == best && advance(masked, {"FILL"}) &&
               parameter(*masked, 0) == -INFINITY && advance(value, {"SET_ROWS"}) && value->source[1] == best &&
               value->source[2] == masked && advance(value, {"RESHAPE"});
    }

    // llama.cpp keeps the sum from zero by a floor, or by adding a little. moeblas tests for zero instead.
    bool divide_by_sum(const Tensor*& value) {
        constexpr float kLargestFloor = 0x1p-14F, kLargestAddend = 1e-12F;
        const Tensor* sum = value;
        if (!advance(sum, {"SUM_ROWS"})) return false;
        const bool is_guarded =
            advance(sum, {"CLAMP"})
                ? parameter(*sum, 0) <= kLargestFloor && parameter(*sum, 1) == INFINITY
                : advance(sum, {"SCALE"}) && parameter(*sum, 0) == 1 && std::abs(parameter(*sum, 1)) <= kLargestAddend;
        return is_guarded && advance(value, {"DIV"}) && value->source[1] == sum;
    }

    // Whether nothing else needs what the nodes compute on the way to these two.
    bool is_private(const Tensor* ids, const Tensor* weights) const {
        const std::span nodes(graph_.nodes + first_, graph_.nodes + end_);
        return std::ranges::all_of(nodes, [&](const Tensor* node) {
            return node == ids || node == weights || is_used_only_by(graph_, node, {nodes.data(), nodes.size()});
        });
    }

    const Graph& graph_;
    int first_, end_;
};

}  // namespace

void add_routings(const Graph& graph, int64_t most_tokens, std::vector<Match>& matches) {
    for (int first = 0; first < graph.node_count; ++first) {
        const Tensor& node = *graph.nodes[first];
        if (!is(&node, {"MUL_MAT"}) || !needs_computing(node) || !is_plain_leaf(node.source[0])) continue;
        const Tensor& x = *node.source[1];
        if (x.type != MOEBLAS_F32 || x.stride[0] != sizeof(float) || x.extent[0] % 8 != 0 ||
            rows_in(x) != x.extent[1] || x.extent[1] > most_tokens || node.extent[0] > MOEBLAS_MAX_EXPERTS) {
            continue;
        }
        if (std::optional<Match> match = RoutingParser(graph, first).parse()) matches.push_back(*match);
    }
    std::ranges::sort(matches, {}, &Match::first);
}

}  // namespace moeblas::ggml
