// What the choice of kernels and tiles knows about a GPU's speed.
#pragma once

namespace moeblas::impl::cuda {

// The cycles that one of an SM's four tensor cores takes for 16 by 8 by 32 products with mma.sync, from NVIDIA's
// published rates. Workstation cards share a GeForce's compute capability, and have twice its bf16 rate.
struct TensorCycles {
    int bf16, int8;
};

constexpr TensorCycles tensor_cycles(int major, int minor) {
    if (major == 8 && minor == 0) return {16, 8};
    if (major == 8 || major == 12) return {64, 16};
    return {12, 6};
}

// Scaling an int8 instruction's sums takes about 16 cycles of its own, so int8 pays only where bf16 takes far longer.
constexpr bool prefers_int8(const TensorCycles& cycles) { return cycles.bf16 >= 32; }

struct Rates {
    TensorCycles tensor;
    double cycles, bytes;  // of one SM and of the memory, in a microsecond
};

}  // namespace moeblas::impl::cuda
