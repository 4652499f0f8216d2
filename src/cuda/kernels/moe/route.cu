// From logits to experts and weights, as moeblas/ops.h defines it.
//
// Tile: one warp a token. Each expert's rank lies in shared memory, and the best is picked and struck out R times.
// Bound: by the latency of R warp reductions.
#include <cfloat>

#include "cuda/kernels/moe/params.hpp"
#include "cuda/kernels/ptx/elements.cuh"

namespace moeblas::impl::cuda {
namespace {

// Ranks are integers in the order of the floats that they stand for, so that one instruction finds a warp's largest.
constexpr uint32_t kStruckOut = 0;

MOEBLAS_DEVICE uint32_t to_rank(float value) {
    const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0F);  // no NaN, and one zero
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

MOEBLAS_DEVICE float from_rank(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

MOEBLAS_DEVICE float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
}

// The lowest index among the best; a lane reads only its own entries, so no barrier is needed between picks.
MOEBLAS_DEVICE int take_best(uint32_t* ranks, int count) {
    uint32_t best = kStruckOut, at = count;
    for (int i = threadIdx.x; i < count; i += 32) {
        if (ranks[i] > best) best = ranks[i], at = i;
    }
    at = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? at : count);
    if (at % 32 == threadIdx.x) ranks[at] = kStruckOut;
    return at;
}

class Scores {
public:
    MOEBLAS_DEVICE explicit Scores(const Route& route) : route_(route) {
        if (route.router.scoring != Router::kSoftmax) return;
        for (int expert = threadIdx.x; expert < route.router.experts; expert += 32) top_ = fmaxf(top_, logit(expert));
        top_ = from_rank(__reduce_max_sync(kAllLanes, to_rank(top_)));
        for (int expert = threadIdx.x; expert < route.router.experts; expert += 32) sum_ += expf(logit(expert) - top_);
        sum_ = warp_sum(sum_);
    }

    MOEBLAS_DEVICE float logit(int expert) const {
        return fminf(fmaxf(load_element(route_.logits, blockIdx.x, expert), -INFINITY), FLT_MAX);
    }

    MOEBLAS_DEVICE float operator()(int expert) const {
        const float x = logit(expert);
        switch (route_.router.scoring) {
            case Router::kSoftmax:
                return sum_ > 0 ? expf(x - top_) / sum_ : 0;
            case Router::kSigmoid:
                return x >= 0 ? 1 / (1 + expf(-x)) : expf(x) / (1 + expf(x));
            default:
                return sqrtf(fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
        }
    }

private:
    const Route& route_;
    float top_ = -FLT_MAX, sum_ = 0;
};

MOEBLAS_DEVICE void keep_best_groups(const Router& router, uint32_t* ranks) {
    uint32_t* groups = ranks + router.experts;
    const int size = router.experts / router.groups;
    __syncwarp();
    for (int group = threadIdx.x; group < router.groups; group += 32) {
        uint32_t first = kStruckOut, second = kStruckOut;
        for (int i = group * size; i < (group + 1) * size; ++i) {
            second = max(second, min(first, ranks[i]));
            first = max(first, ranks[i]);
        }
        groups[group] = to_rank(from_rank(first) + (size > 1 ? from_rank(second) : 0));
    }
    for (int used = 0; used < router.groups_used; ++used) take_best(groups, router.groups);
    __syncwarp();
    for (int expert = threadIdx.x; expert < router.experts; expert += 32) {
        if (groups[expert / size] != kStruckOut) ranks[expert] = kStruckOut;
    }
}

__global__ __launch_bounds__(32) void route_token(const __grid_constant__ Route route) {
    extern __shared__ uint32_t ranks[];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Router& router = route.router;
    const Scores scores(route);
    const float* bias = route.selection_bias ? route.selection_bias.row<const float>(0) : nullptr;
    bool has_nan = false;
    for (int expert = threadIdx.x; expert < router.experts; expert += 32) {
        has_nan |= isnan(load_element(route.logits, blockIdx.x, expert));
        ranks[expert] = to_rank(bias != nullptr     ? scores(expert) + bias[expert]
                                : router.groups > 1 ? scores(expert)
                                                    : scores.logit(expert));
    }
    if (router.groups > 1) keep_best_groups(router, ranks);

    int32_t* ids = route.ids.row<int32_t>(blockIdx.x);
    for (int slot = 0; slot < router.top_k; ++slot) {
        const int expert = take_best(ranks, router.experts);
        if (slot % 32 == threadIdx.x) ids[slot] = expert;
    }
    float sum = 0;
    for (int slot = threadIdx.x; slot < router.top_k; slot += 32) sum += scores(ids[slot]);
    sum = warp_sum(sum);
    const float divisor = __any_sync(kAllLanes, has_nan) ? NAN : router.renormalize && sum > 0 ? sum : 1;
    for (int slot = threadIdx.x; slot < router.top_k; slot += 32) {
        float weight = scores(ids[slot]) / divisor * router.scale;
        if (route.expert_scale) weight *= route.expert_scale.row<const float>(0)[ids[slot]];
        route.weights.row<float>(blockIdx.x)[slot] = weight;
    }
}

}  // namespace

Kernel<Route> route_kernel() { return {route_token}; }

}  // namespace moeblas::impl::cuda
