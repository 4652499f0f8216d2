// The benchmark's method, as docs/benchmarks/method.md describes it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "operation.hpp"
#include "random_data.hpp"

namespace moeblas::cli {

// All for one layer, or one product.
struct Timing {
    double median_seconds, least_seconds;
    double bytes;  // of the experts touched, at their size in a file
    double operations;
    double error;  // against the reference
    int32_t runs;
    int32_t chain;  // layers in a run
    bool cold;      // whether so many weights go by that no cache holds them
    std::string kernels;
};

// Times one operation at any number of tokens, on weights that are packed once.
class Timer {
public:
    Timer(const Target& target, const Operation& operation, int64_t max_tokens);

    // Fails if the results are wrong.
    Timing measure(int64_t tokens, bool skewed, double seconds);

private:
    // A routing for each layer in turn. A layer that routes for itself overwrites the ids with its own choice.
    struct Routings {
        int64_t tokens, layers;
        Buffer ids, weights;
    };

    Batch draw(int64_t tokens, bool skewed);
    Routings draw_layers(int64_t tokens, bool skewed, int64_t layers);
    // Of the weights that one of the layers touches, on average.
    double touched_bytes(const Routings& routings) const;
    void fill_input();
    moeblas_view input(int64_t tokens, int64_t layer) const;
    void load_copies(int64_t count);
    void write_input(int64_t row, std::span<const float> values) const;
    std::vector<float> read_rows(const Buffer& from, int64_t first, int64_t count) const;
    moeblas_layer_args arguments(const Routings& routings, int64_t layer) const;
    double check_probes(int64_t tokens, bool skewed);
    std::vector<double> time_chain(const Routings& routings, int32_t runs);
    std::vector<double> time_singly(const Routings& routings);
    bool chain_kept_unit_size(const Routings& routings) const;
    // Each run's time for one layer. They note the conditions in `timing`.
    std::vector<double> measure_on_cpu(int64_t tokens, bool skewed, double seconds, Timing& timing);
    std::vector<double> measure_on_gpu(int64_t tokens, bool skewed, double seconds, Timing& timing);

    const Target& target_;
    const Operation& operation_;
    int64_t max_tokens_, input_rows_;
    moeblas_type element_;  // of inputs and outputs
    int64_t element_bytes_;
    int64_t expert_bytes_ = 0, expert_values_ = 0, dense_bytes_ = 0, dense_values_ = 0;
    Random random_;
    float routing_weight_ = 1;  // of a layer that routes for itself, the scale on its output
    Batch probes_;
    std::vector<double> probe_results_;
    int64_t wanted_copies_;
    std::vector<std::unique_ptr<Loaded>> copies_;
    size_t next_copy_ = 0;
    Buffer input_, outputs_[2], workspace_;
};

}  // namespace moeblas::cli
