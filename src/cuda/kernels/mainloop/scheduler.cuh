// The tile scheduler of the persistent grid.
//
// The host does not know the routing, since reading it back would stall the stream and break graph capture. So the list
// of M tiles, each some sorted pairs of one expert, is made on the device: by moe/sort.cu, or for few pairs by every
// block for itself, which saves a launch. A dense GEMM is one expert, and needs no list. A work tile is an M tile by a
// few N tiles, and each block works out its own from the list's length alone, with no atomics:
//
//     block       0   1   2   3
//     round 0     0   1   2   3      the widest tiles first
//     round 1     7   6   5   4      backwards, so that a block with a wide tile gets a narrow one next
//     round 2     8a  8b  9a  9b     a last round that would leave SMs idle is cut along N
//
// With a few wide tiles and hardly more items than blocks, the widest item would set the time. Then the blocks are
// dealt out to the tiles by cost instead, and each takes one run of its tile's N tiles:
//
//     tile of 128 rows    | block 0 | block 1 | block 2 | block 3 |
//     tile of 30 rows     |      block 4      |      block 5      |
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/ptx/ptx.cuh"
#include "moeblas/ops.h"

namespace moeblas::impl::cuda {

// A block's own list of few pairs, in shared memory.
struct FewList {
    MTile tiles[kFewPairs];
    int32_t positions[kFewPairs];
    int32_t warp_tiles[kFewPairs / 32];
    int32_t count;
};

// Run by the whole block. A thread finds its pair's place by comparing experts with all other pairs, 32 at a time and
// bit by bit, so every block comes to the same list.
MOEBLAS_DEVICE void sort_few(const Work& work, const ExpertIds& ids, FewList& list) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = ceil_div(work.pairs, 32);
    int32_t* experts = list.positions;  // until the positions are known
    int expert = work.experts;          // for a pair that is not here
    if (threadIdx.x < work.pairs) {
        const int id = ids.expert(work.top_k.quotient(threadIdx.x), work.top_k.remainder(threadIdx.x), work.experts);
        if (id >= 0) expert = id;
    }
    // One token's experts nearly always differ, so each pair gets a tile.
    if (work.pairs == work.top_k.value() && warps == 1) {
        if (warp != 0) return;
        const uint32_t here = __ballot_sync(kAllLanes, expert < work.experts);
        list.positions[lane] = lane;
        if (expert < work.experts) list.tiles[__popc(here & ((1U << lane) - 1))] = {expert, lane, 1, true};
        if (lane == 0) list.count = __popc(here);
        return;
    }
    if (warp < warps) experts[threadIdx.x] = expert;
    __syncthreads();

    int row = 0, rank = 0, count = 0;
    for (int others = 0; warp < warps && others < warps; ++others) {
        const int other = experts[32 * others + lane];
        uint32_t same = kAllLanes, less = 0;
#pragma unroll
        for (int bit = 1 << 12; bit > 0; bit /= 2) {
            const uint32_t theirs = __ballot_sync(kAllLanes, other & bit), mine = expert & bit ? kAllLanes : 0;
            less |= same & mine & ~theirs;
            same &= ~(mine ^ theirs);
        }
        row += __popc(less);
        rank += __popc(same & (others < warp ? kAllLanes : others == warp ? (1U << lane) - 1 : 0));
        count += __popc(same);
    }
    row += rank;
    const bool here = expert < work.experts, starts_tile = here && work.list.block_m.remainder(rank) == 0;
    const uint32_t starts = __ballot_sync(kAllLanes, starts_tile);
    if (lane == 0 && warp < warps) list.warp_tiles[warp] = __popc(starts);
    __syncthreads();

    const int tiles = lane < warps ? list.warp_tiles[lane] : 0;
    const int index = __reduce_add_sync(kAllLanes, lane < warp ? tiles : 0) + __popc(starts & ((1U << lane) - 1));
    const int total = __reduce_add_sync(kAllLanes, tiles);
    if (here) list.positions[row] = threadIdx.x;
    const int block_m = work.list.block_m.value();
    if (starts_tile) list.tiles[index] = {expert, row, min(count - rank, block_m), count <= block_m};
    if (threadIdx.x == 0) list.count = total;
}
static_assert(MOEBLAS_MAX_EXPERTS <= 1 << 12);

// Waits until the work can be known, and ends with a barrier for the whole block.
MOEBLAS_DEVICE void await_work(const Work& work, FewList& few) {
    if (!work.settled) wait_for_previous_kernel();
    if (work.source == Work::kFew) sort_few(work, work.ids, few);
    __syncthreads();
}

// A run of one M tile's N tiles.
struct Share {
    int index, first_n_tile, n_tiles;
};

// Run by whole warps, in which a lane gives the rows of one tile, or 0. It bisects for the least time in which the
// blocks can finish, and returns this block's share, which may be empty or longer than an item.
MOEBLAS_DEVICE Share deal_by_cost(const TileSchedule& schedule, int tiles, int rows) {
    constexpr int kBisections = 7;
    const int grid = schedule.grid.value();
    const StageTimes& times = schedule.times;
    const float width = round_up(rows, 8), total = schedule.dealt_n_tiles, an_item = schedule.n_tiles;
    const float fixed = times.fixed + times.row * width, each = times.n_tile + times.n_tile_row * width;
    const float whole = fixed + an_item * each, per_whole = __fdividef(1, whole), per_each = __fdividef(1, each);
    int blocks = rows > 0 ? grid / tiles : 0;
    const float widest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(whole)));
    float step = widest * ceilf(__fdividef(total, an_item * (grid / tiles))), time = step;
#pragma unroll 1
    for (int i = 0; i < kBisections; ++i) {
        step /= 2;
        const float shorter = time - step, items = floorf(shorter * per_whole);
        const float n_tiles = items * an_item + fmaxf(floorf((shorter - items * whole - fixed) * per_each), 0);
        const int needed = rows == 0 ? 0 : n_tiles == 0 ? grid + 1 : __float2int_ru(__fdividef(total - 0.5F, n_tiles));
        if (__reduce_add_sync(kAllLanes, needed) <= grid) time = shorter, blocks = needed;
    }
    const int first_block = sum_before(blocks);
    const int index = __popc(__ballot_sync(kAllLanes, first_block + blocks <= blockIdx.x));
    if (index >= tiles) return {};
    const int parts = __shfl_sync(kAllLanes, blocks, index),
              part = blockIdx.x - __shfl_sync(kAllLanes, first_block, index);
    const int first = part * schedule.dealt_n_tiles / parts;
    return {index, first, (part + 1) * schedule.dealt_n_tiles / parts - first};
}

struct WorkTile {
    MTile tile;
    int first_n_tile, n_tiles;
};

class TileScheduler {
public:
    // A constant, so that a kernel has only the code that it needs.
    enum Kind {
        kInRounds,
        kDealing,  // by cost, if the schedule asks for that
        // One token's pairs nearly always get a tile each. A scheduler that guesses this before the work is known has
        // its first work tile ready, which saves half a microsecond.
        kGuessing,
    };
    struct Early {};

    MOEBLAS_DEVICE TileScheduler(const Work& work, const FewList& few, const TileSchedule& schedule,
                                 Kind kind = kInRounds)
        : work_(work), few_(few), schedule_(schedule), kind_(kind) {
        plan(count_tiles());
    }

    // For use before the work is known, and then `revise`.
    MOEBLAS_DEVICE TileScheduler(Early, const Work& work, const FewList& few, const TileSchedule& schedule, Kind kind)
        : work_(work), few_(few), schedule_(schedule), kind_(kind) {
        if (kind == kGuessing) plan(work.source == Work::kDense ? count_tiles() : work.pairs);
    }
    MOEBLAS_DEVICE void revise() {
        if (const uint32_t tiles = count_tiles(); kind_ != kGuessing || tiles != tiles_) plan(tiles);
    }

    MOEBLAS_DEVICE int rounds() const { return rounds_; }

    MOEBLAS_DEVICE WorkTile item(uint32_t round) const {
        const Share share = kind_ == kGuessing && round == 0 ? first_ : share_of(round);
        return {tile(share.index), share.first_n_tile, share.n_tiles};
    }

    // The positions of a tile's rows; null when they are the sorted rows themselves.
    MOEBLAS_DEVICE const int32_t* positions() const {
        return work_.source == Work::kFew ? few_.positions : work_.positions;
    }

private:
    MOEBLAS_DEVICE uint32_t count_tiles() const {
        return uniform<uint32_t>(work_.source == Work::kDense ? work_.list.block_m.quotient(work_.pairs - 1) + 1
                                 : work_.source == Work::kFew ? few_.count
                                                              : *work_.list.count);
    }

    MOEBLAS_DEVICE bool is_dealt() const {
        return kind_ == kDealing && schedule_.dealt_n_tiles > 0 && tiles_ > 0 && tiles_ <= kMostDealtTiles;
    }

    MOEBLAS_DEVICE void plan(uint32_t tiles) {
        tiles_ = tiles;
        if (is_dealt()) {
            const uint32_t lane = threadIdx.x % 32;
            const Share share = deal_by_cost(schedule_, tiles, lane < tiles ? tile(lane).m : 0);
            first_ = {uniform(share.index), uniform(share.first_n_tile), uniform(share.n_tiles)};
            rounds_ = small_quotient(first_.n_tiles + schedule_.n_tiles - 1, schedule_.n_tiles);
            return;
        }
        const uint32_t items = tiles * schedule_.blocks.value(), left = schedule_.grid.remainder(items);
        full_rounds_ = schedule_.grid.quotient(items);
        parts_ = 1;
#pragma unroll
        for (int parts = 2; parts <= kMaxNTiles; ++parts) {
            if (parts <= schedule_.n_tiles && parts * left <= gridDim.x) parts_ = parts;
        }
        rounds_ = full_rounds_ + (place(full_rounds_) < left * parts_ ? 1 : 0);
        if (kind_ != kGuessing || rounds_ == 0) return;
        const Share first = share_of(0);
        first_ = {uniform(first.index), uniform(first.first_n_tile), uniform(first.n_tiles)};
    }

    MOEBLAS_DEVICE Share share_of(uint32_t round) const {
        if (is_dealt()) {
            const int begin = round * first_.n_tiles / rounds_, end = (round + 1) * first_.n_tiles / rounds_;
            return {first_.index, first_.first_n_tile + begin, end - begin};
        }
        // Wide tiles are bound by arithmetic and narrow ones by memory, so half of the blocks start from each end.
        if (work_.source == Work::kListed && 2 * blockIdx.x >= gridDim.x) round = rounds_ - 1 - round;
        // The items of a last round that would leave blocks idle are cut into parts.
        const uint32_t parts = round < full_rounds_ ? 1 : parts_;
        const uint32_t whole = small_quotient(place(round), parts), part = place(round) - whole * parts;
        const uint32_t begin = small_quotient(part * schedule_.n_tiles, parts);
        const uint32_t end = small_quotient((part + 1) * schedule_.n_tiles, parts);

        // A band of tiles walks the channels together, so that a round's weights and tokens both stay in L2.
        constexpr uint32_t kBand = 8;
        const uint32_t index = round * gridDim.x + whole;
        const uint32_t first = schedule_.blocks.quotient(index / kBand) * kBand,
                       within = index - first * schedule_.blocks.value();
        const uint32_t band = min(kBand, tiles_ - first), block = band == kBand ? within / kBand : within / band;
        return {static_cast<int>(first + within - block * band), static_cast<int>(block * schedule_.n_tiles + begin),
                static_cast<int>(end - begin)};
    }

    // Tiles come widest first, and every other round runs backwards, which evens out the blocks' loads.
    static MOEBLAS_DEVICE uint32_t place(uint32_t round) { return round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

    // For a divisor of 1 to 4 and a dividend below 2^15.
    static MOEBLAS_DEVICE uint32_t small_quotient(uint32_t dividend, uint32_t divisor) {
        return divisor == 3 ? dividend * 21846 >> 16 : dividend >> divisor / 2;
    }

    MOEBLAS_DEVICE MTile tile(int index) const {
        if (work_.source != Work::kDense) return (work_.source == Work::kFew ? few_.tiles : work_.list.tiles)[index];
        const int block_m = work_.list.block_m.value(), first = index * block_m;
        return {0, first, min(block_m, work_.pairs - first), tiles_ == 1};
    }

    const Work& work_;
    const FewList& few_;
    const TileSchedule& schedule_;
    Kind kind_;
    uint32_t tiles_, full_rounds_, parts_, rounds_;
    Share first_{};
};

template <class Arch>
inline constexpr auto kSchedulerKind = Arch::kAsynchronous ? TileScheduler::kDealing : TileScheduler::kInRounds;

MOEBLAS_DEVICE int position_of(const int32_t* positions, int sorted_row) {
    return positions != nullptr ? positions[sorted_row] : sorted_row;
}

// Which channel row r (`row` 0) or r + 8 (`row` 1) of a warp's operand is. With a gate they are the same channel of
// gate and up, which so meet in one thread; without, they are neighbours, which one store writes.
struct OperandChannel {
    int strip, channel;  // within the N tile, and within the strip
};

MOEBLAS_DEVICE OperandChannel operand_channel(bool gated, int warp, int row) {
    const int r = threadIdx.x % 32 / 4;
    if (gated) return {row, 8 * warp + 2 * (r % 4) + r / 4};
    return {warp / 2, 16 * (warp % 2) + 2 * r + row};
}

// In bytes, from the start of the weights.
MOEBLAS_DEVICE int64_t place_of(const GemmParams& params, int expert) {
    return params.places != nullptr ? params.places[expert] : int64_t{expert} * params.strips * params.strip_bytes;
}

}  // namespace moeblas::impl::cuda
