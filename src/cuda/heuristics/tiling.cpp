#include "cuda/heuristics/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace moeblas::impl::cuda {
namespace {

// Microseconds, fitted on an H100. Only the ranking of the choices matters, and other GPUs take the same one.
constexpr double kStageTime = 0.2;        // whatever the tile
constexpr double kNTileTime = 0.075;      // a stage, for each N tile...
constexpr double kNTileRowTime = 0.0011;  // ...and for each of its rows
constexpr double kWideRowTime = 0.0013;   // a stage, for each row of a tile too wide to overlap its steps
constexpr double kItemTime = 0.5;
constexpr double kBytesPerTime = 24000;  // for each SM

// One outcome of the routing.
struct Outcome {
    double experts, tiles, rows;  // in use; in all; a tile
};

// Uniform routing, with more or fewer tiles than the mean by `deviations`.
Outcome expect(const MoeShape& shape, int block_m, double deviations) {
    const double share = std::min(1.0, static_cast<double>(shape.top_k) / shape.experts);
    const double unused = std::pow(1 - share, static_cast<double>(shape.tokens));
    const auto pairs = static_cast<double>(shape.pairs());
    const double mean = shape.experts * (1 - unused);
    const double spread = std::sqrt(std::max(0.0, std::min(pairs - mean, shape.experts * unused)) / 2);
    const double experts = std::clamp(std::round(mean + deviations * spread), 1.0, pairs);
    // Where experts are near a tile's height, some need one tile more than others.
    const double rows = pairs / experts;
    const double low = std::max(1.0, rows + (deviations / 2 - 1) * std::sqrt(rows * (1 - share)));
    const double high = rows + (deviations / 2 + 1) * std::sqrt(rows * (1 - share));
    const double tiles = std::round(experts * (std::ceil(low / block_m) + std::ceil(high / block_m)) / 2);
    return {experts, tiles, pairs / tiles};
}

// Follows the device's Schedule: full rounds, then a last one whose items are cut into parts.
double predict(const DeviceContext& device, const Geometry& geometry, const GemmParams& params, const Outcome& outcome,
               int n_tiles) {
    const double steps = ceil_div(params.size_k, kStageK);
    const double rows = outcome.rows + 4;
    const int blocks = ceil_div(params.total_n_tiles(), n_tiles);
    const double item_bytes =
        outcome.experts / outcome.tiles * params.total_n_tiles() / blocks * steps * 2 * geometry.stage_bytes();
    const auto round_time = [&](double items, double item_n_tiles) {
        const double step = kStageTime + item_n_tiles * (kNTileTime + kNTileRowTime * rows) +
                            (rows > kWgmmaNarrowM + 4 ? kWideRowTime * rows : 0);
        const double busy = steps * step + kItemTime;
        const double memory = items * item_bytes / (kBytesPerTime * device.sm_count);
        const auto fourth = [](double time) { return time * time * time * time; };
        return std::sqrt(std::sqrt(fourth(busy) + fourth(memory)));  // a maximum with a rounded corner
    };
    const double items = outcome.tiles * blocks;
    const double left = std::fmod(items, device.sm_count);
    const double full = std::floor(items / device.sm_count) * round_time(device.sm_count, n_tiles);
    return left == 0 ? full : full + round_time(left, std::ceil(n_tiles / std::floor(device.sm_count / left)));
}

// Weights that a block keeps in flight: enough for the latency of memory, and for the parts of a last round.
constexpr int kSmallMFlightBytes = 72 << 10;
constexpr int kFlightBytes = 110 << 10;
constexpr int kLookaheadBytes = 64 << 10;

}  // namespace

int choose_block_m(const KernelSet& kernels, const MoeShape& shape) {
    // Where even a favoured expert needs few small-M tiles, their lighter kernel wins.
    if (shape.tokens > kSmallM && shape.pairs() <= 2 * int64_t{shape.experts}) return kSmallM;
    // An expert has one row a token at most, unless a token names it twice, and then it just gets more tiles.
    const int64_t tiles = ceil_div(shape.tokens, kernels.block_m);
    if (tiles > 1 && shape.top_k < shape.experts) return kernels.block_m;
    return static_cast<int>(round_up(ceil_div(shape.tokens, tiles), shape.tokens <= 8 ? 8 : kernels.m_step));
}

void configure_pipeline(const DeviceContext& device, const Layout& layout, const MoeShape& shape, Launch& launch) {
    GemmParams& params = launch.params;
    const Geometry geometry(layout);
    const int block_m = params.work.list.block_m.value();
    const int room = device.shared_bytes - kSharedStorageBytes - codebook_bytes(layout);
    const auto stage_bytes = [&](int n_tiles) {
        const int token_bytes = params.in_scales != nullptr ? 1 : 2;
        return round_up(block_m * kStageK * token_bytes + 2 * n_tiles * geometry.stage_bytes(), 1024);
    };
    const std::array outcomes = {expect(shape, block_m, -1), expect(shape, block_m, 0), expect(shape, block_m, 1)};
    double least = std::numeric_limits<double>::infinity();
    int best = 1;
    for (int n_tiles = kMaxNTiles; n_tiles > 0; --n_tiles) {
        const int stages = room / stage_bytes(n_tiles);
        if (stages < 2) continue;
        double time = 0;
        for (const Outcome& outcome : outcomes) time += predict(device, geometry, params, outcome, n_tiles);
        if (stages == 2) time *= 1.2;
        // Skewed routing makes wider tiles than expected, which want more N tiles.
        if (time < least * (block_m > kSmallM ? 0.95 : 1.01)) least = time, best = n_tiles;
    }
    params.schedule = {best, ceil_div(params.total_n_tiles(), best), device.sm_count};
    params.stage_bytes = stage_bytes(best);
    const int wanted =
        ceil_div(block_m > kSmallM ? kFlightBytes : kSmallMFlightBytes, 2 * best * geometry.stage_bytes());
    params.stages = std::min({room / params.stage_bytes, std::max(wanted, 4), kMaxStages});
    // Over half of the shared memory, or blocks that start early would pile up on the first idle SMs.
    launch.grid = {dim3(device.sm_count), 128 * (best + 1),
                   std::max(params.stages * params.stage_bytes + codebook_bytes(layout), device.shared_bytes / 2)};
}

Lookahead look_ahead_to(const GemmParams& next) {
    if (next.places != nullptr) return {};
    const int bytes = kLookaheadBytes / (2 * next.schedule.n_tiles) / 16 * 16;
    return {next.weights, next.strip_bytes, next.strips,
            static_cast<int32_t>(std::min<int64_t>(next.strip_bytes, bytes)), next.schedule};
}

}  // namespace moeblas::impl::cuda
