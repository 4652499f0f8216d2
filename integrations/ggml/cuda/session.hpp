// One of ggml's CUDA back ends, with its graphs cut around the products by packed weights.
//
// A token is some thousands of launches, ggml's and ours in turn, and the card would wait for the host to make them. So
// a small batch's graph is run directly the first time, captured whole the second, and is one launch from then on.
#pragma once

#include "../runner.hpp"
#include "card_site.hpp"

namespace moeblas::ggml::cuda {

class Session {
public:
    // Before the back end's table is changed.
    Session(Card& card, Backend* backend, moeblas_stream stream)
        : card_(card), backend_(backend), stock_(*backend), site_(card, backend, stream) {}

    // ggml lets a back end reorder a graph, and keep tensors alive for longer, before it allocates their memory.
    void optimize(Graph& graph, Optimization* optimization);
    Status compute(Graph& graph);
    // Frees the back end too.
    static void end(std::unique_ptr<Session> session);

private:
    struct Replay {
        bool has_run = false;
        std::optional<CapturedGraph> graph;
    };
    struct Treatment {
        bool is_ours;
        Replay* replay;  // null for a graph that is always run directly
    };
    void update_cache(const Graph& graph);
    void forget_stale_graphs();
    Treatment treatment_of(const Graph& graph);

    Card& card_;
    Backend* backend_;
    const Backend stock_;
    CardSite site_;
    Runner runner_{site_};
    bool has_announced_ = false;

    // A graph gets a new identity whenever it is built again, as when batches of two sizes take turns.
    std::unordered_map<uint64_t, Treatment> by_identity_;
    std::unordered_map<size_t, Replay> by_contents_;
    int64_t captured_nodes_ = 0, changes_seen_ = 0;
    int64_t captures_ = 0, replays_ = 0;
};

}  // namespace moeblas::ggml::cuda
