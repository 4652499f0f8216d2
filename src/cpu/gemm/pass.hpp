// A grouped GEMM: one product for every sorted pair, with its epilogue. gemm is a pass with one expert, and the layer
// is two passes.
#pragma once

#include "backend/calls.hpp"
#include "cpu/gemm/inputs.hpp"
#include "cpu/gemm/scheduler.hpp"
#include "cpu/moe/combiner.hpp"
#include "cpu/runtime/threads.hpp"

namespace moeblas::impl::cpu {

struct Pairs {
    int32_t experts, top_k;
    const int32_t* offsets;
    const int32_t* positions;  // null: in order
};

// Which of a core's units multiply an expert's pairs.
enum Units : uint8_t { kVectorUnits, kMatrixUnit };

struct Operand {
    struct Path {
        const Pipeline* pipeline = nullptr;  // null if no expert takes it
        Inputs inputs;
    };

    Projection projection;
    std::array<Path, 2> paths;  // by Units. The matrix unit's inputs are in sorted order
};

struct Pass {
    enum InputRow : uint8_t { kToken, kPosition, kSorted };

    Units units_for(int32_t expert) const {
        return pairs.offsets[expert + 1] - pairs.offsets[expert] >= least_matrix_pairs ? kMatrixUnit : kVectorUnits;
    }
    bool is_gated() const { return gate.projection.weights != nullptr; }

    Pairs pairs;
    int64_t rows;
    Operand main, gate;
    InputRow input_row = kToken;  // for the vector units
    int32_t least_matrix_pairs = INT32_MAX;

    // Before the biases, both products are multiplied by alpha, or by the pair's entry in `input_weights`.
    float alpha = 1;
    View input_weights;
    Activation activation;

    // The results go to one of these three.
    View y;  // by position, added to beta * y
    float beta = 0;
    const Pass* next = nullptr;  // to its inputs, in sorted order
    const Combiner* combiner = nullptr;
};

// `room` is as for Scheduler.
void run_pass(const Kernels& kernels, const Pass& pass, const Team& team, Scheduler::Run* room);
// The second reads the first's results, and `room` is twice as large. They share a parallel-for and a queue of tiles,
// so that threads fetch the second's weights while the first ends. A thread waits only for tiles that running threads
// hold, so the team's tasks need not run at the same time.
void run_passes(const Kernels& kernels, const Pass& first, const Pass& second, const Team& team, Scheduler::Run* room);

}  // namespace moeblas::impl::cpu
