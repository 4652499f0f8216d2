// How fast this machine's link and processor are, and how to divide a batch's missing experts between them.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "offload/host_experts.hpp"

namespace moeblas::impl::offload {

// In seconds.
struct Rates {
    double upload_a_byte;
    double upload_latency;     // beyond that, until the last of many has been packed and noticed
    double read_a_byte;        // by the host's threads, for an expert with one row
    double multiply_a_weight;  // by them, for each further row

    double upload(const HostExperts& layer) const { return upload_a_byte * layer.bytes(); }
    double compute(const HostExperts& layer, int32_t rows) const {
        return read_a_byte * layer.bytes() + multiply_a_weight * layer.weights() * (rows - 1);
    }
    double compute(const HostExperts& layer, std::span<const int32_t> rows) const {
        double seconds = 0;
        for (const int32_t count : rows) seconds += compute(layer, count);
        return seconds;
    }

    // Each side is slower beside the other than it was alone, so every prompt corrects the rates a little.
    static double correction(double seconds, double predicted) {
        return predicted > 0 ? std::pow(std::clamp(seconds / predicted, 0.5, 2.0), 0.25) : 1;
    }
    void correct_uploads(double seconds, double predicted) { upload_a_byte *= correction(seconds, predicted); }
    void correct_host(double seconds, double predicted) {
        read_a_byte *= correction(seconds, predicted);
        multiply_a_weight *= correction(seconds, predicted);
    }

    // An upload costs the same whatever the rows, so the link takes the busiest experts, and as many as lets both
    // sides end soonest. `rows` falls, and the link is busy for `backlog` first.
    size_t experts_to_upload(const HostExperts& layer, std::span<const int32_t> rows, double backlog) const {
        double on_host = compute(layer, rows);
        backlog += upload_latency;
        size_t taken = 0;
        for (; taken < rows.size() && (backlog += upload(layer)) < on_host; ++taken)
            on_host -= compute(layer, rows[taken]);
        return taken;
    }
};

}  // namespace moeblas::impl::offload
