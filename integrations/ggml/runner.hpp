// Runs the part of a graph that the host hands over: whole blocks as one call, other products one by one, and the
// steps between those on a CPU back end of the host's.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "storage.hpp"

namespace moeblas::ggml {

class Runner {
public:
    Runner();
    Runner(const Runner&) = delete;
    ~Runner();

    void set_threads(int count);
    void run(const Graph& graph);

private:
    const std::vector<Match>& matches_in(const Graph& graph);
    bool run_block(const Block& block);
    void run_dense_product(const Tensor& node);
    void run_expert_product(const Tensor& node);
    void run_on_host(const Graph& graph, int first, int end);
    void compute_on_host(Graph part, Tensor** nodes, int count);
    moeblas_buffer workspace(int64_t bytes);

    int32_t thread_count_;
    moeblas_threads threads_;
    Backend* host_cpu_ = nullptr;
    moeblas::Buffer workspace_;
    std::unordered_map<uint64_t, std::vector<Match>> matches_;
    std::map<std::array<int64_t, 4>, GemmPlan> dense_plans_;
    std::vector<int32_t> offsets_, positions_;
    std::vector<float> output_;
    struct {
        int64_t blocks = 0, products = 0;
    } expert_calls_, dense_calls_;
};

}  // namespace moeblas::ggml
