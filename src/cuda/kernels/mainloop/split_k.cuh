// Split-K, for a dense GEMM that has far fewer tiles than the card has SMs. One SM takes 0.2 microseconds to dequantize
// a stage of one N tile, however many warps share the work, so only more SMs make such a GEMM faster.
//
// The blocks along y form a cluster, and each takes one part of K. The first adds up their sums, which the others write
// to its shared memory. That changes the order of the sums with the batch, so only a device that allows it does this.
// Each block has one work tile, of one N tile.
#pragma once

#include "cuda/kernels/mainloop/pipeline.cuh"

namespace moeblas::impl::cuda {

// The block's part. It starts on a multiple of kSuperblock.
MOEBLAS_DEVICE int first_k(const GemmParams& params) { return blockIdx.y * params.part_k; }
MOEBLAS_DEVICE int depth(const GemmParams& params) { return min(params.part_k, params.size_k - first_k(params)); }

// For consumers; threads that have exited count as arrived. True for those that end with the whole sums.
template <int Count>
MOEBLAS_DEVICE bool add_parts(int rows, float (&sums)[Count]) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.y == 1) return true;
    constexpr int kGroupBytes = 128 * sizeof(float4);
    const int part_bytes = ceil_div(rows, 8) * kGroupBytes;
    const auto for_groups = [&](const auto& body) {
#pragma unroll
        for (int group = 0; group < Count / 4 && 8 * group < rows; ++group) body(sums + 4 * group, group * kGroupBytes);
    };
    uint32_t place = shared_address(stage_memory) + threadIdx.x % 128 * sizeof(float4);
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");  // the stages are now free
    if (blockIdx.y != 0) {
        asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(place) : "r"(place + (blockIdx.y - 1) * part_bytes));
        for_groups([&](const float* from, int at) {
            asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(place + at), "f"(from[0]),
                         "f"(from[1]), "f"(from[2]), "f"(from[3]));
        });
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (blockIdx.y != 0) return false;
#pragma unroll 1
    for (int part = 1; part < gridDim.y; ++part, place += part_bytes) {
        for_groups([&](float* to, int at) {
            const float4 other = *reinterpret_cast<const float4*>(shared_pointer(place + at));
            to[0] += other.x, to[1] += other.y, to[2] += other.z, to[3] += other.w;
        });
    }
#endif
    return true;
}

}  // namespace moeblas::impl::cuda
