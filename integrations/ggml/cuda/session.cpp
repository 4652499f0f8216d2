#include "session.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <shared_mutex>

#include "../host.hpp"

namespace moeblas::ggml::cuda {
namespace {

// Above this, the card is slower than the host's launches, and a capture would not be paid back.
constexpr int64_t kMostCapturedTokens = 128;
// Above this, an expert cache gains by uploading for the very same call, which it cannot do in a capture.
constexpr int64_t kMostCapturedCachedTokens = 31;
// Up to this, ggml's own product by quantized experts never waits for the stream, which a capture forbids.
constexpr int64_t kMostStockExpertTokens = 4;
// Captured graphs take memory on the card, and a growing context makes new ones without end.
constexpr int64_t kMostCapturedNodes = 1 << 16;
constexpr size_t kMostKnownGraphs = 4096;

// Freeing a back end destroys its cuBLAS handle, which breaks a capture on another thread.
std::shared_mutex capturing;

std::span<Tensor*> nodes_of(const Graph& graph) { return {graph.nodes, static_cast<size_t>(graph.node_count)}; }

bool suits_capture(const Tensor* node) {
    const std::string_view operation = host().op_name(node);
    if (!needs_computing(*node) || (operation != "MUL_MAT" && operation != "MUL_MAT_ID")) return true;
    if (is_product(*node) && takes_on_card(*node))
        return tokens_of(*node) <= (reads_host_memory(*node) ? kMostCapturedCachedTokens : kMostCapturedTokens);
    return is_dense(*node) || (is_quantized(*node->source[0]) && node->source[1]->type == MOEBLAS_F32 &&
                               tokens_of(*node) <= kMostStockExpertTokens);
}

// Whether a step reads host memory outside the blocks that are one call.
bool waits_for_cpu(const Graph& graph, const std::vector<Match>& matches) {
    const auto is_remote = [](const Tensor* node) { return reads_host_memory(*node) && needs_computing(*node); };
    int64_t steps = std::ranges::count_if(nodes_of(graph), is_remote);
    for (const Match& match : matches)
        steps -= match.block ? std::count_if(graph.nodes + match.first, graph.nodes + match.end, is_remote) : 0;
    return steps > 0;
}

// Of all that decides which kernels are launched, and on what.
size_t hash_contents(const Graph& graph, const std::vector<Match>& matches) {
    std::string bytes;
    const auto add = [&](const auto& value, size_t size = 0) {
        bytes.append(reinterpret_cast<const char*>(&value), size != 0 ? size : sizeof(value));
    };
    for (const Tensor* node : nodes_of(graph)) {
        add(*node, offsetof(Tensor, name));
        for (const Tensor* source : node->source) {
            if (source == nullptr) continue;
            add(*source, offsetof(Tensor, op));
            add(source->data);
        }
    }
    for (const Match& match : matches) add(std::array{match.first, match.end});
    return std::hash<std::string>{}(bytes);
}

}  // namespace

// ggml's own reordering would move other nodes into our blocks, so it sees only the gaps between them. One call reads
// all of a block's inputs while it writes the output, so none may give its memory up before that.
void Session::optimize(Graph& graph, Optimization* optimization) {
    int done = 0;
    const auto optimize_gap = [&](int end) {
        Graph gap = graph;
        gap.nodes += done;
        gap.node_count = end - done;
        if (end > done && stock_.optimize != nullptr) stock_.optimize(backend_, &gap, optimization);
    };
    gather_products(graph, takes_on_card);
    const std::vector<Match> matches = find_matches(graph, takes_on_card);
    site_.cached_blocks().note(matches);
    for (const Match& match : matches) {
        optimize_gap(match.first);
        done = match.end;
        if (match.output == graph.nodes[match.first]) continue;
        const Tensor& first = *graph.nodes[match.first];
        for (const Tensor* input :
             std::initializer_list<const Tensor*>{first.source[1], first.source[2], match.addend,
                                                  match.block ? match.block->routing_weights : nullptr}) {
            if (input != nullptr) optimization->keep_until(optimization->data, input, match.output);
        }
    }
    optimize_gap(graph.node_count);
}

void Session::update_cache(const Graph& graph) {
    CachedBlocks& blocks = site_.cached_blocks();
    if (graph.identity == 0 || !by_identity_.contains(graph.identity)) blocks.note(runner_.matches_in(graph));
    if (!blocks.is_stale()) return;
    backend_->wait(backend_);
    ++card_.changes;
    blocks.rebuild();
}

void Session::forget_stale_graphs() {
    const int64_t changes = card_.changes + runner_.reallocations();
    if (std::exchange(changes_seen_, changes) == changes && captured_nodes_ < kMostCapturedNodes &&
        std::max(by_identity_.size(), by_contents_.size()) < kMostKnownGraphs) {
        return;
    }
    by_identity_.clear();
    by_contents_.clear();
    captured_nodes_ = 0;
}

// An identity of 0 says nothing.
Session::Treatment Session::treatment_of(const Graph& graph) {
    if (const auto known = by_identity_.find(graph.identity); graph.identity != 0 && known != by_identity_.end())
        return known->second;
    Treatment& treatment = by_identity_[graph.identity] = {};
    treatment.is_ours = std::ranges::any_of(
        nodes_of(graph), [&](const Tensor* node) { return site_.is_read_by(*node) || site_.is_remote(*node); });
    if (!treatment.is_ours) return treatment;
    if (!std::exchange(has_announced_, true)) {
        card_.census.announce(fmt::format("{}'s {}", card_.stock.name(card_.decorated), site_.device().info().kernels));
    }
    const std::vector<Match>& matches = runner_.matches_in(graph);
    if (card_.may_capture && std::ranges::all_of(nodes_of(graph), suits_capture) && !waits_for_cpu(graph, matches))
        treatment.replay = &by_contents_[hash_contents(graph, matches)];
    return treatment;
}

Status Session::compute(Graph& graph) {
    update_cache(graph);
    forget_stale_graphs();
    const auto [is_ours, replay] = treatment_of(graph);
    if (!is_ours) return stock_.compute(backend_, &graph);
    // The direct run also makes the plans, the workspace and any plain copies, which a capture must find ready.
    if (replay == nullptr || !replay->has_run) {
        runner_.run(graph);
        if (replay != nullptr) replay->has_run = true;
        return Status::kSuccess;
    }
    if (!replay->graph) {
        const std::shared_lock lock(capturing);
        replay->graph.emplace(site_.device(), site_.stream(), [&](moeblas_stream) { runner_.run(graph); });
        captured_nodes_ += graph.node_count;
        ++captures_;
    }
    replay->graph->launch(site_.stream());
    ++replays_;
    return Status::kSuccess;
}

void Session::end(std::unique_ptr<Session> session) {
    const std::scoped_lock lock(capturing);
    Backend* backend = session->backend_;
    const auto free = session->stock_.free;
    if (host().verbose && session->has_announced_)
        report(fmt::format("captured {} graphs and launched them {} times", session->captures_, session->replays_));
    backend->wait(backend);
    session.reset();
    free(backend);
}

}  // namespace moeblas::ggml::cuda
