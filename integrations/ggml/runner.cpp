#include "runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "host.hpp"
#include "placement.hpp"

namespace moeblas::ggml {
namespace {

// OpenMP's workers are ggml's too, so the two never compete for cores.
void parallel_for(void* count, int32_t tasks, void (*task)(void*, int32_t), void* data) {
#pragma omp parallel for schedule(static, 1) num_threads(*static_cast <int32_t*>(count))
    for (int32_t index = 0; index < tasks; ++index) task(data, index);
}

// A tensor of 4-byte elements as a matrix whose rows are the steps along `axis`. Null is an operand left out.
moeblas_view rows_of(const Tensor* tensor, int axis, size_t offset = 0) {
    if (tensor == nullptr) return {};
    return {tensor->data, tensor->type, static_cast<int64_t>(tensor->stride[axis] / 4), static_cast<int64_t>(offset)};
}

moeblas_view tokens_in(const Tensor& tensor) { return rows_of(&tensor, token_axis(tensor)); }

moeblas_view bias_of(const Product& product) { return rows_of(product.bias, 1, product.rows.first * sizeof(float)); }

bool overlap(const Tensor& a, const Tensor* b) {
    const auto start = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
    const auto end = [&](const Tensor& tensor) {
        uintptr_t last = start(tensor);
        for (int axis = 0; axis < 4; ++axis) last += (tensor.extent[axis] - 1) * tensor.stride[axis];
        return last + tensor.stride[0];
    };
    return b != nullptr && start(a) < end(*b) && start(*b) < end(a);
}

bool reads_own_buffer(const Tensor& node) {
    return std::ranges::any_of(node.source,
                               [](const Tensor* source) { return source != nullptr && is_in_own_buffer(*source); });
}

// An id of -1 names no expert, and its row is zero.
void clear_absent_rows(const Tensor& product) {
    const Tensor& ids = *product.source[2];
    for (int64_t token = 0; token < ids.extent[1]; ++token) {
        const auto* row = reinterpret_cast<const int32_t*>(static_cast<std::byte*>(ids.data) + token * ids.stride[1]);
        for (int64_t slot = 0; slot < ids.extent[0]; ++slot) {
            if (row[slot] >= 0) continue;
            std::memset(static_cast<std::byte*>(product.data) + token * product.stride[2] + slot * product.stride[1], 0,
                        product.extent[0] * sizeof(float));
        }
    }
}

}  // namespace

Runner::Runner()
    : thread_count_(cpu().info().threads),
      threads_(sized(moeblas_threads{0, thread_count_, &thread_count_, parallel_for})) {}

Runner::~Runner() {
    if (host_cpu_ != nullptr) host_cpu_->free(host_cpu_);
    if (!host().verbose) return;
    report(fmt::format("ran {} fused blocks and {} single products of experts, and {} and {} of dense weights",
                       expert_calls_.blocks, expert_calls_.products, dense_calls_.blocks, dense_calls_.products));
}

void Runner::set_threads(int count) { threads_.count = thread_count_ = std::max(count, 1); }

void Runner::run(const Graph& graph) {
    int waiting = 0;  // the first node that is left for the host
    for (const Match& match : matches_in(graph)) {
        run_on_host(graph, std::exchange(waiting, match.first), match.first);
        if (bool fused = false; match.block && had_memory([&] { fused = run_block(*match.block); }) && fused)
            waiting = match.end;
        for (int at = waiting; at < match.end; ++at) {
            const Tensor& node = *graph.nodes[at];
            if (!is_product(node)) continue;
            run_on_host(graph, waiting, at);
            const bool done = had_memory([&] { is_dense(node) ? run_dense_product(node) : run_expert_product(node); });
            // With no room for a workspace, the host multiplies what it can read.
            if (!done && is_packed(*node.source[0]))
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
    return matches_[graph.identity] = find_matches(graph, takes_on_cpu);
}

bool Runner::run_block(const Block& block) {
    const bool gated = block.gate.rows.stack != nullptr;
    const auto gate = gated ? weights_for(block.gate.rows) : std::make_shared<Weights>();
    const auto up = weights_for(block.up.rows);
    const auto down = weights_for(block.down.rows);
    if (!gate || !up || !down) return false;

    const Tensor& output = *block.output;
    const int64_t hidden = output.extent[0];
    const int64_t tokens = output.extent[1] * output.extent[2] * output.extent[3];
    const MoePlan plan(cpu(), {.experts = static_cast<int32_t>(block.up.rows.stack->extent[2]),
                               .top_k = block.top_k,
                               .hidden = hidden,
                               .width = block.up.rows.count,
                               .gate_type = gated ? block.gate.rows.stack->type : 0,
                               .up_type = block.up.rows.stack->type,
                               .down_type = block.down.rows.stack->type,
                               .ungated = !gated,
                               .activation = block.activation,
                               .limit = block.limit,
                               .alpha = block.alpha,
                               .precision = block.precision});
    // The host may have given the output the memory of an input that its own steps would be done with by then.
    const moeblas_view x = tokens_in(*block.up.x);
    const bool in_place = x.data == output.data && x.stride == hidden;
    const bool detour = (overlap(output, block.up.x) && !in_place) || overlap(output, block.up.ids) ||
                        overlap(output, block.routing_weights);
    if (detour) output_.resize(tokens * hidden);
    plan.run({.tokens = tokens,
              .gate = gate->get(),
              .up = up->get(),
              .down = down->get(),
              .gate_bias = bias_of(block.gate),
              .up_bias = bias_of(block.up),
              .down_bias = bias_of(block.down),
              .x = x,
              .ids = rows_of(block.up.ids, 1),
              .routing_weights = rows_of(block.routing_weights, 2),
              .y = view(detour ? output_.data() : output.data, MOEBLAS_F32)},
             workspace(plan.workspace(tokens)), &threads_);
    if (detour) {
#pragma omp parallel for num_threads(thread_count_) if (tokens >= thread_count_)
        for (int64_t token = 0; token < tokens; ++token)
            std::copy_n(&output_[token * hidden], hidden, static_cast<float*>(output.data) + token * hidden);
    }
    ++(block.up.ids != nullptr ? expert_calls_ : dense_calls_).blocks;
    return true;
}

void Runner::run_dense_product(const Tensor& node) {
    const Tensor& matrix = *node.source[0];
    const moeblas_gemm_desc desc{
        .type = matrix.type, .precision = precision_of(node), .rows = matrix.extent[1], .columns = matrix.extent[0]};
    const GemmPlan& plan =
        dense_plans_.try_emplace({desc.type, desc.precision, desc.rows, desc.columns}, cpu(), desc).first->second;
    const int64_t tokens = tokens_of(node);
    plan.run({.tokens = tokens,
              .weights = weights_for({&matrix, 0, desc.rows})->get(),
              .x = tokens_in(*node.source[1]),
              .y = tokens_in(node)},
             workspace(plan.workspace(tokens)), &threads_);
    ++dense_calls_.products;
}

void Runner::run_expert_product(const Tensor& node) {
    const Tensor& stack = *node.source[0];
    const Tensor& x = *node.source[1];
    const Tensor& ids = *node.source[2];
    const auto experts = static_cast<int32_t>(stack.extent[2]);
    const int64_t rows = rows_per_part(stack);
    const int64_t slots = ids.extent[0];
    const bool per_pair = x.extent[1] > 1;

    const auto run_pairs = [&](int64_t token, int64_t tokens, int64_t slot, int64_t count) {
        const auto top_k = static_cast<int32_t>(count);
        const SortPlan sort(cpu(), {.experts = experts, .top_k = top_k});
        const MoeGemmPlan product(cpu(), {.experts = experts,
                                          .top_k = top_k,
                                          .rows = rows,
                                          .columns = stack.extent[0],
                                          .type = stack.type,
                                          .input_per_pair = per_pair,
                                          .precision = precision_of(node)});
        const moeblas_buffer scratch = workspace(std::max(sort.workspace(tokens), product.workspace(tokens)));
        offsets_.resize(experts + 1);
        positions_.resize(tokens * top_k);
        sort.run({.tokens = tokens,
                  .ids = rows_of(&ids, 1, token * ids.stride[1] + slot * ids.stride[0]),
                  .offsets = view(offsets_),
                  .positions = view(positions_)},
                 scratch, &threads_);
        for (int64_t first = 0; first < stack.extent[1]; first += rows) {
            product.run(
                {.tokens = tokens,
                 .weights = weights_for({&stack, first, rows})->get(),
                 .offsets = view(offsets_),
                 .positions = view(positions_),
                 .x = rows_of(&x, per_pair ? 1 : 2, token * x.stride[2] + (per_pair ? slot * x.stride[1] : 0)),
                 .y = rows_of(&node, 1, token * node.stride[2] + slot * node.stride[1] + first * sizeof(float))},
                scratch, &threads_);
        }
    };

    ++expert_calls_.products;
    clear_absent_rows(node);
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
        if (!needs_computing(*graph.nodes[at]) || !reads_own_buffer(*graph.nodes[at])) continue;
        compute_on_host(graph, graph.nodes + first, at - first);
        first = at + 1;
        // Other contexts may share the weights, so it is copies of their descriptions that point at the plain bytes.
        Tensor node = *graph.nodes[at];
        std::vector<Tensor> sources;
        sources.reserve(node.source.size());
        for (Tensor*& source : node.source) {
            if (source == nullptr || !is_in_own_buffer(*source)) continue;
            sources.emplace_back(*source).data = plain_data(*source);
            source = &sources.back();
        }
        Tensor* only = &node;
        compute_on_host(graph, &only, 1);
    }
    compute_on_host(graph, graph.nodes + first, end - first);
}

void Runner::compute_on_host(Graph part, Tensor** nodes, int count) {
    if (std::none_of(nodes, nodes + count, [](const Tensor* node) { return needs_computing(*node); })) return;
    Device* device = host().find_device(DeviceKind::kCpu);
    if (host_cpu_ == nullptr && device != nullptr) host_cpu_ = device->start(device, nullptr);
    if (host_cpu_ == nullptr) throw std::runtime_error("the program has no CPU back end");
    reinterpret_cast<SetThreads>(device->registry->find_function(device->registry, kSetThreadsName))(host_cpu_,
                                                                                                     thread_count_);

    part.nodes = nodes;
    part.node_count = count;
    part.identity = 0;
    if (host_cpu_->compute(host_cpu_, &part) != Status::kSuccess)
        throw std::runtime_error("the program's CPU back end failed");
}

moeblas_buffer Runner::workspace(int64_t bytes) {
    if (workspace_.bytes() < bytes) {
        workspace_ = {};
        workspace_ = {cpu(), bytes};
    }
    return workspace_.get();
}

}  // namespace moeblas::ggml
