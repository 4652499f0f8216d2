// Runs the part of a graph that the host hands over: whole blocks as one call, other products one by one, and the
// steps between those on ggml's own kernels.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "site.hpp"

namespace moeblas::ggml {

class Runner {
public:
    explicit Runner(Site& site) : site_(site) {}
    Runner(const Runner&) = delete;
    ~Runner();

    void run(const Graph& graph);
    const std::vector<Match>& matches_in(const Graph& graph);
    // It rises whenever memory that earlier calls used is freed.
    int64_t reallocations() const { return reallocations_; }

private:
    bool run_block(const Block& block, const Match& match);
    bool run_router(const Routing& routing, const Tensor& weights);
    // Calls `run` with the block's operands that have a row for each token.
    void run_on_tokens(const Block& block, const Match& match, const auto& run);
    // Runs as many as one call can, from the first on, and returns how many.
    size_t run_dense_products(const Graph& graph, std::span<const Match> matches);
    void run_expert_product(const Tensor& node);
    void run_on_host(const Graph& graph, int first, int end);
    void compute_on_host(Graph part, Tensor** nodes, int count);
    // Null if the stack was packed with other boundaries.
    std::shared_ptr<const Weights> weights_for(const Rows& rows) const;
    moeblas_buffer at_least(int64_t bytes, moeblas::Buffer& buffer);

    // Making a plan asks the driver, so each is made once.
    using PlanKey = std::array<double, 12>;
    template <class Plan, class Desc>
    const Plan& plan(std::map<PlanKey, Plan>& plans, const Desc& desc);

    Site& site_;
    moeblas::Buffer workspace_, sorted_pairs_, detour_;
    int64_t reallocations_ = 0;
    std::unordered_map<uint64_t, std::vector<Match>> matches_;
    std::map<PlanKey, GemmPlan> dense_plans_;
    std::map<PlanKey, MoePlan> block_plans_;
    std::map<PlanKey, RouterPlan> router_plans_;
    std::map<PlanKey, SortPlan> sort_plans_;
    std::map<PlanKey, MoeGemmPlan> expert_plans_;
    struct {
        int64_t blocks = 0, products = 0;
    } expert_calls_, dense_calls_;
    int64_t router_calls_ = 0;
};

}  // namespace moeblas::ggml
