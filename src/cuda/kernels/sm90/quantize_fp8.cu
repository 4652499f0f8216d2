// Rounds rows to E4M3 for the FP8 GEMM, with one scale a row. Compiled for sm_90a alone.
//
// Tile: a warp a row, or a block where rows are few or long. A thread takes 8 values at a time.
// Data: within each 32 columns, values go to the order in which the GEMM's threads hold the weights. Rows are filled
//   with zeros to whole stages. A row's start stays in registers between finding its largest value and rounding it.
// Bound: by memory.
#include <cuda_fp8.h>

#include "cuda/kernels/moe/params.hpp"
#include "cuda/kernels/ptx/vec8.cuh"

namespace moeblas::impl::cuda {
namespace {

constexpr float kLargestE4m3 = 448;
constexpr int kKept = 4;

// The quad holds 32 columns. Lanes l and l + 2 trade halves, and their bytes alternate in the result.
MOEBLAS_DEVICE uint2 round_and_order(const Vec8& vec, float factor) {
    const auto four = [&](int i) {
        const float* v = vec.values + i;
        return __nv_fp8x4_e4m3(float4{v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor}).__x;
    };
    const bool upper = threadIdx.x % 4 >= 2;
    const uint32_t low = four(0), high = four(4);
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? low : high, 2);
    const uint32_t first = upper ? got : low, second = upper ? high : got;
    return {__byte_perm(first, second, 0x5140), __byte_perm(first, second, 0x7362)};
}

__global__ __launch_bounds__(kRowThreads) void quantize_rows(const __grid_constant__ Quantize quantize) {
    __shared__ uint32_t largest_of_warp[kRowThreads / 32];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int threads = quantize.row_threads, thread = threadIdx.x & (threads - 1), step = 8 * threads;
    const int64_t row = threads == 32 ? int64_t{blockIdx.x} * (kRowThreads / 32) + threadIdx.x / 32 : blockIdx.x;
    if (row >= quantize.rows) return;
    const auto load = [&](int first) {
        const int column = first + 8 * thread;
        return column < quantize.columns ? load_vec8(quantize.from, row, column, quantize.columns - column) : Vec8{};
    };
    uint32_t largest = 0;  // as bits, which order as the magnitudes do, with NaN on top
    const auto include = [&](const Vec8& vec) {
#pragma unroll
        for (const float value : vec.values) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
    };
    Vec8 kept[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept[i] = load(i * step);
#pragma unroll 2
    for (int first = kKept * step; first < quantize.columns; first += step) include(load(first));
#pragma unroll
    for (const Vec8& vec : kept) include(vec);
    largest = __reduce_max_sync(kAllLanes, largest);
    if (threads > 32) {
        if (threadIdx.x % 32 == 0) largest_of_warp[threadIdx.x / 32] = largest;
        __syncthreads();
        largest = __reduce_max_sync(kAllLanes, largest_of_warp[threadIdx.x % (kRowThreads / 32)]);
    }

    const float scale = at_least(__uint_as_float(largest) * (1 / kLargestE4m3), 0x1p-126F), factor = 1 / scale;
    if (thread == 0) quantize.scales[row] = scale;
    const auto store = [&](int first, const Vec8& vec) {
        const uint2 bytes = round_and_order(vec, factor);
        const int column = first + thread / 4 * 32 + thread % 2 * 16 + thread % 4 / 2 * 8;
        if (column < quantize.stride) *reinterpret_cast<uint2*>(quantize.to + row * quantize.stride + column) = bytes;
    };
#pragma unroll
    for (int i = 0; i < kKept; ++i) store(i * step, kept[i]);
#pragma unroll 2
    for (int first = kKept * step; first < quantize.stride; first += step) store(first, load(first));
}

}  // namespace

Kernel<Quantize> quantize_kernel() { return {quantize_rows}; }

}  // namespace moeblas::impl::cuda
