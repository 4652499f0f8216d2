#include "cuda/heuristics/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

namespace moeblas::impl::cuda {
namespace {

// What a stage takes where the tensor cores keep up, in microseconds on an H100. These figures are fitted there, and
// other GPUs scale them by their clock. Only the ranking of the choices matters.
constexpr StageTimes kWgmmaTimes{0.2, 0, 0.075, 0.0011};  // and those of any kernel for small M
constexpr StageTimes kMmaTimes{0.2, 0, 0.09, 0.0038};
constexpr StageTimes kInt8Times{0.24, 0.0052, 0.145, 0.0031};
constexpr float kWideRowTime = 0.0013;  // for each row of a tile too wide for wgmma to overlap its steps
constexpr double kItemTime = 0.5;
constexpr double kH100Cycles = 1980;
constexpr double kReachedBandwidth = 0.945;

// The kernel of one launch.
struct KernelCosts {
    StageTimes times = kWgmmaTimes;
    int fragments = 1;      // of a warp. With two, two N tiles have a warp for each tensor core
    int tensor_cycles = 0;  // see TensorCycles; wgmma's are in its times
    int token_bytes;        // of a row in a stage

    KernelCosts(const DeviceContext& device, Precision precision, const Layout& layout, int block_m)
        : token_bytes(precision == Precision::kBf16 ? 2 * kStageK : kStageK) {
        if (precision == Precision::kInt8) {
            token_bytes += token_planes(layout) * kPlaneBytes;
            tensor_cycles = device.rates.tensor.int8;
            if (block_m <= kSmallM && device.kernels.int8_small_m_gemm != nullptr) return;
            times = kInt8Times;
            fragments = kInt8Fragments;
        } else if (device.kernels.block_m == kMmaBlockM) {
            tensor_cycles = device.rates.tensor.bf16;
            if (block_m > kSmallM) times = kMmaTimes;
        }
    }

    // In microseconds on an H100's clock.
    double stage_time(double n_tiles, double rows) const {
        n_tiles = std::ceil(n_tiles / fragments) * fragments;
        const double issuing = times.row * rows + n_tiles * (times.n_tile + times.n_tile_row * rows) +
                               (rows > kWgmmaNarrowM + 4 ? kWideRowTime * rows : 0);
        const double multiplying = n_tiles * (rows / 8) * (kStageK / 32.0) * tensor_cycles / kH100Cycles;
        return times.fixed + std::max(issuing, multiplying);
    }
};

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
double predict(const DeviceContext& device, const KernelCosts& costs, const Geometry& geometry,
               const GemmParams& params, const Outcome& outcome, int n_tiles) {
    const double steps = ceil_div(params.size_k, kStageK);
    const double rows = outcome.rows + 4;
    const int blocks = ceil_div(params.total_n_tiles(), n_tiles);
    const double item_bytes =
        outcome.experts / outcome.tiles * params.total_n_tiles() / blocks * steps * 2 * geometry.stage_bytes();
    const auto round_time = [&](double items, double item_n_tiles) {
        const double busy =
            (steps * costs.stage_time(item_n_tiles, rows) + kItemTime) * kH100Cycles / device.rates.cycles;
        const double memory = items * item_bytes / (kReachedBandwidth * device.rates.bytes);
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
constexpr double kLeastDealtRounds = 0.75, kMostDealtRounds = 3;

// It takes twice the pipelined GEMM's instructions for a weight, and more for each token. So it needs SMs to spare,
// unless it saves launches.
bool relay_is_faster(const DeviceContext& device, size_t gemms, int strips, int tokens) {
    constexpr int kMostTiles = 4;
    const int sms = device.sm_count, tiles = ceil_div(tokens, kFewTokens);
    if (gemms > 1) return tiles == 1 && strips <= 2 * sms;
    if (device.splits_k && strips <= sms) return false;
    if (2 * strips <= sms) return tiles <= kMostTiles && strips * tiles <= sms;
    return tokens == 1 ? 4 * strips <= 5 * sms : tokens == 2 && strips <= sms;
}

}  // namespace

int choose_block_m(const KernelSet& kernels, Precision precision, const MoeShape& shape) {
    if (precision == Precision::kF32) return kTf32BlockM;
    const int block_m = precision == Precision::kInt8  ? kMmaBlockM
                        : precision == Precision::kFp8 ? kFp8BlockM
                                                       : kernels.block_m;
    // Where even a favoured expert needs few small-M tiles, their lighter kernel wins.
    if (shape.tokens > kSmallM && shape.pairs() <= 2 * int64_t{shape.experts}) return kSmallM;
    // An expert has one row a token at most, unless a token names it twice, and then it just gets more tiles.
    const int64_t tiles = ceil_div(shape.tokens, block_m);
    if (tiles > 1 && shape.top_k < shape.experts) return block_m;
    return static_cast<int>(round_up(ceil_div(shape.tokens, tiles), shape.tokens <= 8 ? 8 : kernels.m_step));
}

void configure_pipeline(const DeviceContext& device, Precision precision, const Layout& layout, const MoeShape& shape,
                        Launch& launch) {
    GemmParams& params = launch.params;
    const Geometry geometry(layout);
    const int block_m = params.work.list.block_m.value();
    const int book_bytes = shared_codebook_bytes(layout, precision == Precision::kBf16);
    const int room = device.shared_bytes - kSharedStorageBytes - book_bytes;
    const KernelCosts costs(device, precision, layout, block_m);
    const auto stage_bytes = [&](int n_tiles) {
        return round_up(block_m * costs.token_bytes + 2 * n_tiles * geometry.stage_bytes(), 1024);
    };
    const std::array outcomes = {expect(shape, block_m, -1), expect(shape, block_m, 0), expect(shape, block_m, 1)};
    double least = std::numeric_limits<double>::infinity();
    int best = 1;
    const int most_n_tiles = precision == Precision::kFp8 ? kFp8NTiles : kMaxNTiles;
    for (int n_tiles = most_n_tiles; n_tiles > 0; --n_tiles) {
        const int stages = room / stage_bytes(n_tiles);
        if (stages < 2) continue;
        double time = 0;
        for (const Outcome& outcome : outcomes) time += predict(device, costs, geometry, params, outcome, n_tiles);
        if (stages == 2) time *= 1.2;
        // Skewed routing makes wider tiles than expected, which want more N tiles.
        if (time < least * (block_m > kSmallM ? 0.95 : 1.01)) least = time, best = n_tiles;
    }
    // A few rounds cannot even out tiles of different widths, nor fill their last one. The costs are wgmma's alone.
    const double tiles = outcomes[1].tiles, rounds = tiles * params.total_n_tiles() / (most_n_tiles * device.sm_count);
    const bool deals = block_m > kSmallM && costs.tensor_cycles == 0 && tiles > 1 && tiles <= kMostDealtTiles &&
                       device.sm_count >= kMostDealtTiles && rounds > kLeastDealtRounds && rounds <= kMostDealtRounds;
    if (deals && room / stage_bytes(most_n_tiles) > 2) best = most_n_tiles;
    // A dense GEMM with an SM for each N tile leaves the others to the kernels beside it.
    const int64_t items = ceil_div(shape.pairs(), block_m) * params.total_n_tiles();
    const bool is_narrow = params.work.source == Work::kDense && items <= device.sm_count;
    const int grid = is_narrow ? static_cast<int>(items) : device.sm_count;
    if (is_narrow) best = 1;
    params.schedule = {best, ceil_div(params.total_n_tiles(), best), grid};
    if (deals && (params.work.source != Work::kDense || tiles * params.schedule.blocks.value() > grid)) {
        params.schedule.dealt_n_tiles = params.total_n_tiles();
        params.schedule.times = costs.times;
        params.schedule.times.row += kWideRowTime;
    }
    params.stage_bytes = stage_bytes(best);
    const int wanted =
        ceil_div(block_m > kSmallM ? kFlightBytes : kSmallMFlightBytes, 2 * best * geometry.stage_bytes());
    params.stages = std::min({room / params.stage_bytes, std::max(wanted, 4), kMaxStages});
    // Over half of the shared memory, or blocks that start early would pile up on the first idle SMs.
    launch.grid = {dim3(grid), 128 + best * 128 / costs.fragments,
                   std::max(params.stages * params.stage_bytes + book_bytes, device.shared_bytes / 2)};
}

std::optional<Grid> configure_relay(const DeviceContext& device, size_t count, Relay& relay) {
    const std::span gemms(relay.gemms, count);
    const GemmParams& first = gemms[0].params;
    int strips = 0;
    for (const RelayGemm& gemm : gemms) strips += gemm.params.strips;
    if (first.size_k % 8 != 0 || !relay_is_faster(device, count, strips, first.work.pairs)) return {};
    // The next kernel's blocks can then stream their weights meanwhile.
    const int room = device.shared_bytes / 2 - kSharedStorageBytes;
    const int tiles = ceil_div(first.work.pairs, kFewTokens), turns = ceil_div(first.size_k, kStageK * kRelayWarps);
    relay.token_bytes = std::min(first.work.pairs, kFewTokens) * relay_token_pitch(first.in_form);
    // Where there are SMs enough, blocks that start early must not pile up on the first idle ones.
    int shared_bytes = 2 * strips * tiles <= device.sm_count ? device.shared_bytes / 2 : 0;
    for (RelayGemm& gemm : gemms) {
        const Layout& layout = kLayouts[gemm.params.layout];
        const Geometry geometry(layout);
        gemm.codebook_bytes = shared_codebook_bytes(layout, true);
        const int other_bytes = gemm.codebook_bytes + kRelayWarps * relay.token_bytes;
        const int turn_bytes = kRelayWarps * geometry.stage_bytes();
        gemm.params.stages = std::min({(room - other_bytes) / turn_bytes, turns, kMaxStages});
        if (gemm.params.stages <= 0) return {};
        gemm.params.stage_bytes = geometry.stage_bytes();
        gemm.overlap_bytes = geometry.header_leads(false) ? 0 : geometry.header_bytes();
        gemm.half_stage_bytes = geometry.header_scales ? geometry.stage_bytes() : geometry.chunk_bytes();
        shared_bytes = std::max(shared_bytes, gemm.params.stages * turn_bytes + other_bytes);
    }
    return Grid{dim3(strips, tiles), 32 * kRelayWarps, shared_bytes};
}

void split_k(const DeviceContext& device, int sms, Launch& launch) {
    constexpr int kLeastPartK = 2 * kSuperblock;
    GemmParams& params = launch.params;
    const int block_m = params.work.list.block_m.value();
    const int64_t items = ceil_div(int64_t{params.work.pairs}, block_m) * params.total_n_tiles();
    const auto parts =
        static_cast<int>(std::min<int64_t>({block_m <= kMmaBlockM ? 4 : 2, sms / items, params.size_k / kLeastPartK}));
    if (parts < 2 || params.work.source != Work::kDense) return;
    params.part_k = round_up(ceil_div(params.size_k, parts), kSuperblock);
    launch.grid.blocks.y = launch.grid.cluster = ceil_div(params.size_k, params.part_k);
    // Larger clusters cannot use every SM, so two blocks must fit on one. With wide tiles they would not.
    if (launch.grid.cluster > 2) leave_half_an_sm(device, launch);
}

void leave_half_an_sm(const DeviceContext& device, Launch& launch) {
    GemmParams& params = launch.params;
    const int room = device.shared_bytes / 2 - 2 * kSharedStorageBytes;
    const int book_bytes = shared_codebook_bytes(kLayouts[params.layout], true);
    params.stages = std::min(params.stages, std::max((room - book_bytes) / params.stage_bytes, 2));
    launch.grid.shared_bytes = std::max(params.stages * params.stage_bytes + book_bytes, room);
}

void share_sms(const DeviceContext& device, const Launch& in_front, Launch& launch) {
    constexpr int kLeastStages = 3;
    GemmParams& params = launch.params;
    if (launch.grid.cluster > 1 || std::max(in_front.grid.threads, launch.grid.threads) > kSharingThreads) return;
    const int codebook = shared_codebook_bytes(kLayouts[params.layout], true);
    const int room = device.shared_bytes - in_front.grid.shared_bytes - 3 * kSharedStorageBytes - codebook;
    if (room < kLeastStages * params.stage_bytes) return;
    params.stages = std::min(params.stages, room / params.stage_bytes);
    // Never a third block.
    launch.grid.shared_bytes = std::max(params.stages * params.stage_bytes + codebook, device.shared_bytes / 3);
}

Warming warm_experts(const DeviceContext& device, const MoeShape& shape, const GemmParams& params) {
    constexpr double kLeastShareInUse = 0.75;
    if (params.work.settled || params.places != nullptr || params.work.source == Work::kDense ||
        expect(shape, kSmallM, 0).experts < kLeastShareInUse * shape.experts) {
        return {};
    }
    const int32_t strips = shape.experts * params.strips;
    const int64_t each = device.l2_bytes / 3 / (params.gate != nullptr ? 2 : 1) / strips;
    const auto bytes = static_cast<int32_t>(std::min(each, params.strip_bytes) / 16 * 16);
    return {bytes > 0 ? strips : 0, bytes};
}

Lookahead look_ahead_to(const GemmParams& next) {
    if (next.places != nullptr) return {};
    const int bytes = kLookaheadBytes / (2 * next.schedule.n_tiles) / 16 * 16;
    return {next.weights, next.strip_bytes, next.strips,
            static_cast<int32_t>(std::min<int64_t>(next.strip_bytes, bytes)), next.schedule};
}

}  // namespace moeblas::impl::cuda
