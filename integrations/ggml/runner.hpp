// Runs the part of a graph that the host hands over: whole blocks as one call, other products one by one, and the
// steps between those on a CPU back end of the host's.
#pragma once

#include <memory>
#include <vector>

#include "patterns.hpp"

namespace moeblas::ggml {

class Runner {
public:
    Runner();
    Runner(const Runner&) = delete;
    ~Runner();

    void set_threads(int count);
    void run(const Graph& graph);

private:
    // Runs the block that starts at node `first` and returns the node after it, or returns `first` if there is none.
    int try_block(const Graph& graph, int first);
    bool run_block(const Block& block, const Tensor& output);
    void run_product(const Tensor& node);
    void run_on_host(const Graph& graph, int first, int end);
    moeblas_buffer workspace(int64_t bytes);

    int32_t thread_count_;
    moeblas_threads threads_;
    Backend* host_cpu_ = nullptr;
    moeblas::Buffer workspace_;
    std::vector<int32_t> offsets_, positions_;
    std::vector<float> output_;
    int64_t blocks_ = 0, products_ = 0;
};

}  // namespace moeblas::ggml
