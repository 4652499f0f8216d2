// The backward pass's kernels and their arguments, under the rules of ../params.hpp.
#pragma once

#include "backend/training.hpp"
#include "cuda/kernels/params.hpp"

namespace moeblas::impl::cuda {

// y = the sum over parts of x[part] * matrices[part], where a row of x has its parts side by side.
struct TransposedParams {
    // `size_n` is a matrix's columns and `size_k` its rows. `strips` and `strip_bytes` describe it as it is packed.
    GemmParams gemm;
    const uint8_t* matrices[2];
    int32_t parts;
    // For the pipelined kernel alone.
    Geometry geometry;
    int32_t token_slots, packed_slots, decoded_slots;  // the first is even
};

inline constexpr int kTransposedThreads = 512;
inline constexpr int kTransposedMaxSlots = 8;
inline constexpr int kTransposedStorageBytes = 2048;  // shared memory beside the rings
inline constexpr int kDecodedChunkBytes = 2 * kChunkK * kChunkK;

// The kernel for bf16 operands, and its largest tile. An N tile is kStageK columns.
struct TransposedKernel {
    Kernel<TransposedParams> kernel;
    int block_m, n_tiles;
};
TransposedKernel wgmma_transposed_kernel();
TransposedKernel mma_transposed_kernel();

inline constexpr int kTransposedF32BlockM = 64;  // its N tile is one chunk
inline constexpr int kTransposedF32Threads = 256;
Kernel<TransposedParams> transposed_f32_kernel();

inline constexpr int kActivationThreads = 256;  // at most
struct ActivationKernels {
    Kernel<ActivationCall> forward;
    Kernel<ActivationBackwardCall> backward;
};
// A `usual` call is gated, and all its rows of floats are whole 16-byte words of bf16.
ActivationKernels activation_kernels(Activation::Function function, bool usual);

}  // namespace moeblas::impl::cuda
