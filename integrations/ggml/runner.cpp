#include "runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "host.hpp"
#include "routing.hpp"
#include "storage.hpp"

namespace moeblas::ggml {
namespace {

// A tensor of 4-byte elements as a matrix whose rows are the steps along `axis`. Null is an operand left out.
moeblas_view rows_of(const Tensor* tensor, int axis, size_t offset = 0) {
    if (tensor == nullptr) return {};
    return {tensor->data, tensor->type, static_cast<int64_t>(tensor->stride[axis] / 4), static_cast<int64_t>(offset)};
}

moeblas_view tokens_in(const Tensor& tensor) { return rows_of(&tensor, token_axis(tensor)); }

moeblas_view bias_of(const Product& product) { return rows_of(product.bias, 1, product.rows.first * sizeof(float)); }

moeblas_view scales_of(const Product& product) { return rows_of(product.scales, 1); }

bool overlap(const Tensor& a, const Tensor* b) {
    const auto start = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
    const auto end = [&](const Tensor& tensor) {
        uintptr_t last = start(tensor);
        for (int axis = 0; axis < 4; ++axis) last += (tensor.extent[axis] - 1) * tensor.stride[axis];
        return last + tensor.stride[0];
    };
    return b != nullptr && start(a) < end(*b) && start(*b) < end(a);
}

// Those that the runner sets.
auto fields_of(const moeblas_gemm_desc& d) { return std::tie(d.type, d.precision, d.rows, d.columns); }
auto fields_of(const moeblas_router_desc& d) {
    const moeblas_route_desc& r = *d.routing;
    return std::tie(d.hidden, r.experts, r.top_k, r.scoring, r.renormalize, r.scale);
}
auto fields_of(const moeblas_sort_desc& d) { return std::tie(d.experts, d.top_k); }
auto fields_of(const moeblas_moe_gemm_desc& d) {
    return std::tie(d.experts, d.top_k, d.rows, d.columns, d.type, d.input_per_pair, d.precision);
}
auto fields_of(const moeblas_moe_desc& d) {
    return std::tie(d.experts, d.top_k, d.hidden, d.width, d.gate_type, d.up_type, d.down_type, d.ungated, d.activation,
                    d.limit, d.alpha, d.precision);
}

}  // namespace

Runner::~Runner() {
    if (!host().verbose) return;
    if (router_calls_ > 0) report(fmt::format("ran {} routers", router_calls_));
    report(fmt::format("ran {} fused blocks and {} single products of experts, and {} and {} of dense weights",
                       expert_calls_.blocks, expert_calls_.products, dense_calls_.blocks, dense_calls_.products));
}

template <class Plan, class Desc>
const Plan& Runner::plan(std::map<PlanKey, Plan>& plans, const Desc& desc) {
    const auto key = [](auto... fields) { return PlanKey{static_cast<double>(fields)...}; };
    return plans.try_emplace(std::apply(key, fields_of(desc)), site_.device(), desc).first->second;
}

void Runner::run(const Graph& graph) {
    int waiting = 0;  // the first node that is left for the host
    const std::span<const Match> matches = matches_in(graph);
    for (size_t index = 0; index < matches.size(); ++index) {
        const Match& match = matches[index];
        if (match.first < waiting) continue;
        run_on_host(graph, std::exchange(waiting, match.first), match.first);
        had_memory([&] {
            const size_t done = match.block     ? size_t{run_block(*match.block, match)}
                                : match.routing ? size_t{run_router(*match.routing, *match.output)}
                                                : run_dense_products(graph, matches.subspan(index));
            if (done > 0) waiting = matches[index + done - 1].end;
        });
        for (int at = waiting; at < match.end; ++at) {
            const Tensor& node = *graph.nodes[at];
            if (!is_product(node) || site_.is_remote(node)) continue;
            run_on_host(graph, waiting, at);
            const bool done = had_memory([&] {
                if (!is_dense(node)) return run_expert_product(node);
                run_dense_products(graph, std::array{Match{.first = at, .end = at + 1, .output = &node}});
            });
            // With no room for a workspace, the host multiplies what it can read.
            if (const Stack* held = site_.held(*node.source[0]); !done && held != nullptr && held->packed())
                throw std::runtime_error("there is no memory for the workspace of a product");
            waiting = done ? at + 1 : at;
        }
    }
    run_on_host(graph, waiting, graph.node_count);
}

// The scheduler gives each piece of a new graph a new identity, and decoding runs the same pieces for many tokens.
// An identity of 0 says nothing.
const std::vector<Match>& Runner::matches_in(const Graph& graph) {
    constexpr size_t kMostPieces = 4096;
    if (const auto known = matches_.find(graph.identity); graph.identity != 0 && known != matches_.end())
        return known->second;
    if (matches_.size() >= kMostPieces) matches_.clear();
    std::vector<Match>& matches = matches_[graph.identity] = find_matches(graph, site_.takes());
    if (site_.most_routed_tokens() > 0) add_routings(graph, site_.most_routed_tokens(), matches);
    return matches;
}

bool Runner::run_router(const Routing& routing, const Tensor& weights) {
    const Tensor &x = *routing.x, &matrix = *routing.matrix;
    const bool is_elsewhere =
        std::ranges::any_of(std::array{&matrix, routing.bias, routing.selection_bias},
                            [](const Tensor* tensor) { return tensor != nullptr && is_in_own_buffer(*tensor); });
    if (is_elsewhere || overlap(weights, &x) || overlap(*routing.ids, &x) || overlap(weights, routing.ids))
        return false;
    const moeblas_route_desc desc = sized(routing.desc);
    const RouterPlan& router = plan(router_plans_, moeblas_router_desc{.routing = &desc, .hidden = x.extent[0]});
    router.run({.tokens = x.extent[1],
                .x = rows_of(&x, 1),
                .matrix = view(matrix.data, matrix.type),
                .bias = rows_of(routing.bias, 1),
                .selection_bias = rows_of(routing.selection_bias, 1),
                .ids = rows_of(routing.ids, 1),
                .weights = view(weights.data, MOEBLAS_F32)},
               at_least(router.workspace(x.extent[1]), workspace_), site_.stream());
    ++router_calls_;
    return true;
}

// The host may have given the output the memory of an input that its own steps would be done with by then.
void Runner::run_on_tokens(const Block& block, const Match& match, const auto& run) {
    const Tensor& output = *match.output;
    const int64_t hidden = output.extent[0];
    const auto is_in_the_way = [&](const Tensor* rows) {
        return overlap(output, rows) && (rows->data != output.data || tokens_in(*rows).stride != hidden);
    };
    const bool detour = is_in_the_way(block.up.x) || is_in_the_way(match.addend) || overlap(output, block.up.ids) ||
                        overlap(output, block.routing_weights);
    void* y = detour ? at_least(rows_in(output) * hidden * 4, detour_).data : output.data;
    run(moeblas_layer_args{.tokens = rows_in(output),
                           .x = tokens_in(*block.up.x),
                           .y = view(y, MOEBLAS_F32),
                           .ids = rows_of(block.up.ids, 1),
                           .routing_weights = rows_of(block.routing_weights, 2),
                           .addend = match.addend != nullptr ? tokens_in(*match.addend) : moeblas_view{}});
    if (detour) site_.copy(y, output);
    ++(block.up.ids != nullptr ? expert_calls_ : dense_calls_).blocks;
}

bool Runner::run_block(const Block& block, const Match& match) {
    if (const std::optional<Cache::Layer> layer = site_.cached(block)) {
        run_on_tokens(block, match, [&](const moeblas_layer_args& rows) {
            layer->run(rows, at_least(layer->workspace(rows.tokens), workspace_), site_.stream());
        });
        return true;
    }
    const bool gated = block.gate.rows.stack != nullptr;
    const auto gate = gated ? weights_for(block.gate.rows) : std::make_shared<Weights>();
    const auto up = weights_for(block.up.rows);
    const auto down = weights_for(block.down.rows);
    if (!gate || !up || !down) return false;

    const MoePlan& moe =
        plan(block_plans_, moeblas_moe_desc{.experts = static_cast<int32_t>(block.up.rows.stack->extent[2]),
                                            .top_k = block.top_k,
                                            .hidden = match.output->extent[0],
                                            .width = block.up.rows.count,
                                            .gate_type = gated ? block.gate.rows.stack->type : 0,
                                            .up_type = block.up.rows.stack->type,
                                            .down_type = block.down.rows.stack->type,
                                            .ungated = !gated,
                                            .activation = block.activation,
                                            .limit = block.limit,
                                            .alpha = block.alpha,
                                            .precision = block.precision});
    run_on_tokens(block, match, [&](const moeblas_layer_args& rows) {
        moe.run({.tokens = rows.tokens,
                 .gate = gate->get(),
                 .up = up->get(),
                 .down = down->get(),
                 .gate_bias = bias_of(block.gate),
                 .up_bias = bias_of(block.up),
                 .down_bias = bias_of(block.down),
                 .x = rows.x,
                 .ids = rows.ids,
                 .routing_weights = rows.routing_weights,
                 .addend = rows.addend,
                 .y = rows.y,
                 .gate_scales = scales_of(block.gate),
                 .up_scales = scales_of(block.up),
                 .down_scales = scales_of(block.down)},
                at_least(moe.workspace(rows.tokens), workspace_), site_.stream());
    });
    return true;
}

size_t Runner::run_dense_products(const Graph& graph, std::span<const Match> matches) {
    const Tensor* x = graph.nodes[matches[0].first]->source[1];
    std::vector<Gemm> gemms;
    std::vector<std::shared_ptr<const Weights>> weights;
    int64_t workspace_bytes = 0;
    for (const Match& match : matches.first(std::min<size_t>(matches.size(), MOEBLAS_MAX_GEMMS))) {
        const Tensor& node = *graph.nodes[match.first];
        const std::span earlier = matches.first(gemms.size());
        if (match.block || match.routing || !is_dense(node) || node.source[1] != x ||
            (!gemms.empty() && match.first != earlier.back().end))
            break;
        // The host may have given an output the memory of what its own steps would be done with by then.
        const auto clashes = [&](const Match& other) {
            return overlap(*match.output, other.output) || overlap(*match.output, other.addend) ||
                   overlap(*other.output, match.addend);
        };
        if (match.addend != nullptr && (overlap(*match.output, x) || overlap(*match.output, match.addend))) break;
        if (std::ranges::any_of(earlier, clashes)) break;

        const Tensor& matrix = *node.source[0];
        const GemmPlan& gemm = plan(dense_plans_, moeblas_gemm_desc{.type = matrix.type,
                                                                    .precision = precision_of(node),
                                                                    .rows = matrix.extent[1],
                                                                    .columns = matrix.extent[0]});
        gemms.push_back({&gemm,
                         {.tokens = tokens_of(node),
                          .weights = weights.emplace_back(weights_for({&matrix, 0, matrix.extent[1]}))->get(),
                          .x = tokens_in(*x),
                          .y = tokens_in(*match.output),
                          .bias = match.addend != nullptr ? view(match.addend->data, MOEBLAS_F32) : moeblas_view{}}});
        workspace_bytes = std::max(workspace_bytes, gemm.workspace(tokens_of(node)));
    }
    if (!gemms.empty()) run_gemms(gemms, at_least(workspace_bytes, workspace_), site_.stream());
    dense_calls_.products += std::ssize(gemms);
    return gemms.size();
}

void Runner::run_expert_product(const Tensor& node) {
    const Tensor& stack = *node.source[0];
    const Tensor& x = *node.source[1];
    const Tensor& ids = *node.source[2];
    const auto experts = static_cast<int32_t>(stack.extent[2]);
    const Stack* held = site_.held(stack);
    const int64_t rows = held != nullptr ? held->part_rows() : stack.extent[1];
    const int64_t slots = ids.extent[0];
    const bool per_pair = x.extent[1] > 1;

    const auto run_pairs = [&](int64_t token, int64_t tokens, int64_t slot, int64_t count) {
        const auto top_k = static_cast<int32_t>(count);
        const SortPlan& sort = plan(sort_plans_, moeblas_sort_desc{.experts = experts, .top_k = top_k});
        const MoeGemmPlan& product = plan(expert_plans_, moeblas_moe_gemm_desc{.experts = experts,
                                                                               .top_k = top_k,
                                                                               .rows = rows,
                                                                               .columns = stack.extent[0],
                                                                               .type = stack.type,
                                                                               .input_per_pair = per_pair,
                                                                               .precision = precision_of(node)});
        const moeblas_buffer scratch =
            at_least(std::max(sort.workspace(tokens), product.workspace(tokens)), workspace_);
        const auto* table = static_cast<int32_t*>(at_least(4 * (experts + 1 + tokens * top_k), sorted_pairs_).data);
        const moeblas_view offsets = view(table, MOEBLAS_I32), positions = view(table + experts + 1, MOEBLAS_I32);
        sort.run({.tokens = tokens,
                  .ids = rows_of(&ids, 1, token * ids.stride[1] + slot * ids.stride[0]),
                  .offsets = offsets,
                  .positions = positions},
                 scratch, site_.stream());
        for (int64_t first = 0; first < stack.extent[1]; first += rows) {
            product.run(
                {.tokens = tokens,
                 .weights = weights_for({&stack, first, rows})->get(),
                 .offsets = offsets,
                 .positions = positions,
                 .x = rows_of(&x, per_pair ? 1 : 2, token * x.stride[2] + (per_pair ? slot * x.stride[1] : 0)),
                 .y = rows_of(&node, 1, token * node.stride[2] + slot * node.stride[1] + first * sizeof(float))},
                scratch, site_.stream());
        }
    };

    ++expert_calls_.products;
    site_.clear_absent_rows(node);
    const bool evenly_spaced = !per_pair || x.stride[2] == slots * x.stride[1];
    if (evenly_spaced && slots <= MOEBLAS_MAX_TOP_K) return run_pairs(0, ids.extent[1], 0, slots);
    // While llama.cpp warms up, each token names every expert.
    for (int64_t token = 0; token < ids.extent[1]; ++token) {
        for (int64_t slot = 0; slot < slots; slot += MOEBLAS_MAX_TOP_K) {
            run_pairs(token, 1, slot, std::min<int64_t>(MOEBLAS_MAX_TOP_K, slots - slot));
        }
    }
}

void Runner::run_on_host(const Graph& graph, int first, int end) {
    for (int at = first; at < end; ++at) {
        const bool is_remote = site_.is_remote(*graph.nodes[at]);
        if (!(is_remote || site_.is_read_by(*graph.nodes[at])) || !needs_computing(*graph.nodes[at])) continue;
        compute_on_host(graph, graph.nodes + first, at - first);
        first = at + 1;
        if (is_remote) {
            site_.compute_remotely(*graph.nodes[at]);
            continue;
        }
        // Other contexts may share the weights, so it is copies of their descriptions that point at the plain bytes.
        Tensor node = *graph.nodes[at];
        std::vector<Tensor> sources;
        sources.reserve(node.source.size());
        for (Tensor*& source : node.source) {
            if (source == nullptr || !site_.owns(*source)) continue;
            site_.make_plain(sources.emplace_back(*source));
            source = &sources.back();
        }
        Tensor* only = &node;
        compute_on_host(graph, &only, 1);
    }
    compute_on_host(graph, graph.nodes + first, end - first);
}

void Runner::compute_on_host(Graph part, Tensor** nodes, int count) {
    if (std::none_of(nodes, nodes + count, [](const Tensor* node) { return needs_computing(*node); })) return;
    part.nodes = nodes;
    part.node_count = count;
    part.identity = 0;
    site_.compute(part);
}

std::shared_ptr<const Weights> Runner::weights_for(const Rows& rows) const {
    if (const Stack* held = site_.held(*rows.stack)) return held->part(rows);
    return std::make_shared<Weights>(site_.device(), describe(rows, rows.stack->data),
                                     moeblas_weights_options{.borrow = 1});
}

moeblas_buffer Runner::at_least(int64_t bytes, moeblas::Buffer& buffer) {
    if (buffer.bytes() < bytes) {
        ++reallocations_;
        buffer = {};
        buffer = {site_.device(), bytes};
    }
    return buffer.get();
}

}  // namespace moeblas::ggml
