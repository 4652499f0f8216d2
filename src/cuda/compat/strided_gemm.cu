// The GEMM on weights in the caller's own layout: a tile loader in front of the other GEMMs' inner loops, work
// lists and epilogue.
//
// Tile: 64 channels by 64 tokens, 128 deep; or 128 channels by 128 tokens, 64 deep. In f32, half the tokens.
// Data: every thread decodes two runs of weights into shared memory, as bf16 or f32 and in the direction that they came
//   in. Two blocks share an SM, so one multiplies while the other decodes.
// Bound: by decoding for few rows, then by shared memory (bf16) or the tensor cores (f32).
//
// Both tiles sum along K in the same order, so a token's bits do not depend on its batch.
#include "cuda/compat/strided_loader.cuh"
#include "cuda/kernels/ptx/split_tf32.cuh"
#include "cuda/kernels/sm80/mma.cuh"

namespace moeblas::impl::cuda {
namespace {

constexpr int kNTileWidth = 2 * kStripN;
constexpr int kTf32Pairs = kUnitPairs / 2;  // a whole chunk, once split, would not fit in registers

// A slot is a channel's place in shared memory. Rows 0 to 7 of a warp's operand have eight slots in a row, and so have
// rows 8 to 15, with the channels that operand_channel gives them.
MOEBLAS_DEVICE int first_slot(bool gated, int warp, int half) {
    return gated ? warp / 4 * kNTileWidth + half * kStripN + warp % 4 * 8 : 16 * warp + 8 * half;
}

// Counted from the block's first, in gate or in up if there are both.
MOEBLAS_DEVICE int channel_in(bool gated, int slot) {
    if (!gated) return slot / 16 * 16 + slot % 8 * 2 + slot % 16 / 8;
    return slot / kNTileWidth * kStripN + slot % kStripN / 8 * 8 + slot % 4 * 2 + slot % 8 / 4;
}

// From 16 neighbouring channels to their 16 slots.
MOEBLAS_DEVICE void order_by_slot(bool gated, Run& values) {
    Run slots;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
        slots[i] = gated ? values[i / 8 * 8 + i % 4 * 2 + i % 8 / 4] : values[i % 8 * 2 + i / 8];
    memcpy(values, slots, sizeof slots);
}

// Four matrices of 8 lines by 16 bytes. Each lane names one line, and gets 4 bytes of each matrix.
template <bool Transposed = false>
MOEBLAS_DEVICE void load_matrices(int offset, uint32_t (&to)[4]) {
    const uint32_t from = shared_address(stage_memory) + offset;
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    }
}

template <StridedTile T>
class Stage {
public:
    static constexpr bool kSplitTf32 = T.operand_bytes == 4;
    static constexpr int kTileK = T.size_k();
    static constexpr int kChannelWarps = 4 * T.n_tiles, kWarpRows = T.rows / (kStridedThreads / 32 / kChannelWarps);
    using Sums = float[kWarpRows / 2];

    MOEBLAS_DEVICE explicit Stage(const StridedGemmParams& arguments)
        : params_(arguments.params),
          deep_(arguments.weights.matrix.storage.runs_along_k()),
          gated_(params_.gate != nullptr) {}

    static_assert(T.size_n() * T.size_k() == 2 * kRun * kStridedThreads);

    // Where one of a thread's runs lies in the matrix at k = 0, and in shared memory.
    struct Place {
        int row, k, size_n, to;
    };

    MOEBLAS_DEVICE Place place(const WorkTile& item, uint32_t run) const {
        const int line = deep_ ? run / T.line_runs(true) : run / T.line_runs(false);
        const int along = deep_ ? run % T.line_runs(true) : run % T.line_runs(false);
        const int slot = deep_ ? line : along * kRun;
        const int channel = item.first_n_tile * (gated_ ? T.size_n() / 2 : T.size_n()) + channel_in(gated_, slot);
        return {channel + (gated_ && slot % kNTileWidth >= kStripN ? params_.size_n : 0), deep_ ? along * kRun : line,
                params_.size_n - channel, kWeightsAt + line * line_bytes() + along * T.run_bytes()};
    }

    MOEBLAS_DEVICE RunStart run_at(const Place& place, int expert, int k) const {
        const int size_k = params_.size_k - place.k - k;
        return {expert, place.row, place.k + k, min(size_k, place.size_n) <= 0 ? 0 : deep_ ? size_k : place.size_n};
    }

    // Neighbouring runs.
    template <int Count>
    MOEBLAS_DEVICE void store_weights(const Place& place, Run (&values)[Count]) const {
        if (deep_) {
            unroll<Count>([&](auto i) { store_run(place.to + i * T.run_bytes(), values[i]); });
        } else {
            unroll<Count>([&](auto i) {
                order_by_slot(gated_, values[i]);
                store_run(place.to + i * T.run_bytes(), values[i]);
            });
        }
    }

    static constexpr int kPieces = T.size_k() * T.operand_bytes / 16;  // of a token
    using InputRows = std::array<uint32_t, T.rows * kPieces / kStridedThreads>;

    // Those of the tile's that this thread copies a piece of.
    static MOEBLAS_DEVICE InputRows my_rows(const uint32_t* of_tile) {
        InputRows rows;
#pragma unroll
        for (int i = 0; i < rows.size(); ++i) rows[i] = of_tile[(threadIdx.x + i * kStridedThreads) / kPieces];
        return rows;
    }

    // Rows past the tile's end stay stale, and are never stored. Past K, tokens are zeros.
    MOEBLAS_DEVICE void copy_tokens(const InputRows& input_rows, int rows, int k) const {
        const int piece = threadIdx.x % kPieces, at = k * T.operand_bytes + 16 * piece;
        const int bytes = min(max(params_.size_k * T.operand_bytes - at, 0), 16);
#pragma unroll
        for (int i = 0; i < input_rows.size(); ++i) {
            const int row = threadIdx.x / kPieces + i * (kStridedThreads / kPieces);
            if (row >= rows || k >= params_.size_k) break;
            const int to = kSplitTf32 ? row * T.token_bytes() + 16 * piece
                                      : (row / 8 * kStageChunks + piece / 8) * kSwizzleBytes + row % 8 * 128 +
                                            (piece ^ row) % 8 * 16;
            copy_async(shared_address(stage_memory) + tokens_at(k) + to,
                       params_.in + uint64_t{input_rows[i]} * params_.in_row_bytes + (bytes > 0 ? at : 0), bytes);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // For `rows` tokens from `first_row` on.
    MOEBLAS_DEVICE void multiply(int warp, int k, int first_row, int rows, Sums& sums) const {
        const int tokens = tokens_at(k) + first_row * T.token_bytes();
        if constexpr (kSplitTf32) {
#pragma unroll 2
            for (int at = 0; at < T.size_k(); at += 8 * kTf32Pairs) multiply_tf32(warp, at, tokens, rows, sums);
        } else {
#pragma unroll
            for (int chunk = 0; chunk < T.chunks; ++chunk) {
                uint32_t operands[4][4];
                load_operands(warp, chunk, operands);
                Mma<CpAsyncCopy, kWarpRows>::multiply(
                    sums, operands, shared_address(stage_memory) + tokens + chunk * kSwizzleBytes, rows);
            }
        }
    }

private:
    static constexpr int kWeightsAt = T.weights_at();

    static MOEBLAS_DEVICE int tokens_at(int k) {
        return (k & T.size_k()) == 0 ? 0 : T.interleaves() ? kSwizzleBytes : kWeightsAt / 2;
    }

    MOEBLAS_DEVICE int line_bytes() const { return deep_ ? T.line_bytes(true) : T.line_bytes(false); }

    template <bool Deep>
    static MOEBLAS_DEVICE int weight_at(uint32_t slot, uint32_t k) {
        const uint32_t line = Deep ? slot : k, along = Deep ? k : slot;
        return kWeightsAt + line * T.line_bytes(Deep) + along / kRun * T.run_bytes() + along % kRun * T.operand_bytes;
    }

    static MOEBLAS_DEVICE void store_run(int to, const Run& v) {
        auto* pieces = reinterpret_cast<uint4*>(stage_memory + to);
        const auto word = [&](int i) {
            if constexpr (kSplitTf32) return __float_as_uint(v[i]);
            return narrow_pair(Element::kBf16, v[2 * i % kRun], v[(2 * i + 1) % kRun]);
        };
#pragma unroll
        for (int i = 0; i < T.operand_bytes; ++i)
            pieces[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }

    MOEBLAS_DEVICE void load_operands(int warp, int chunk, uint32_t (&a)[4][4]) const {
        const int line = threadIdx.x % 8, slot = first_slot(gated_, warp, threadIdx.x / 8 % 2);
        const int k = chunk * kChunkK + threadIdx.x / 16 % 2 * 8;
        if (deep_) {
            const int first = weight_at<true>(slot + line, k);
            unroll<4>([&](auto i) { load_matrices(first + i * T.run_bytes(), a[i]); });
        } else {
            const int first = weight_at<false>(slot, k + line);
            unroll<4>([&](auto i) { load_matrices<true>(first + i * kRun * T.line_bytes(false), a[i]); });
        }
    }

    // Lane j of a quad has values j and j + 4 of each eight, which is how matrices of f32 are dealt out.
    MOEBLAS_DEVICE void load_tf32_operands(int warp, int k, float2 (&weights)[2][kTf32Pairs]) const {
        uint32_t a[kTf32Pairs][4];
        if (deep_) {
            const int slot = first_slot(gated_, warp, threadIdx.x / 8 % 2) + threadIdx.x % 8;
            const int first = weight_at<true>(slot, threadIdx.x / 16 % 2 * 4) + k / kRun * T.run_bytes();
            unroll<kTf32Pairs>([&](auto i) { load_matrices(first + weight_at<true>(0, 8 * i) - kWeightsAt, a[i]); });
        } else {
#pragma unroll
            for (int i = 0; i < 4 * kTf32Pairs; ++i) {
                const int slot = first_slot(gated_, warp, i % 2) + threadIdx.x % 32 / 4;
                const uint8_t* first = stage_memory + weight_at<false>(slot, k + threadIdx.x % 4);
                a[i / 4][i % 4] = *reinterpret_cast<const uint32_t*>(first + i / 2 * 4 * T.line_bytes(false));
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * kTf32Pairs; ++i)
            weights[i % 2][i / 2] = {__uint_as_float(a[i / 2][i % 2]), __uint_as_float(a[i / 2][i % 2 + 2])};
    }

    MOEBLAS_DEVICE void multiply_tf32(int warp, int k, int first_token, int rows, Sums& sums) const {
        float2 weights[2][kTf32Pairs];
        load_tf32_operands(warp, k, weights);
        const int first = first_token + threadIdx.x % 8 * T.token_bytes() + 4 * k + threadIdx.x % 32 / 8 * 16;
#pragma unroll
        for (int group = 0; group < kWarpRows / 8; ++group) {
            if (group > 0 && 8 * group >= rows) break;
            uint32_t b[kTf32Pairs / 2][4];
            unroll<kTf32Pairs / 2>([&](auto i) { load_matrices(first + 8 * group * T.token_bytes() + 64 * i, b[i]); });
            const float4 part = multiply_chunk(weights, [&](int pair) {
                return float2{__uint_as_float(b[pair / 2][pair % 2 * 2]),
                              __uint_as_float(b[pair / 2][pair % 2 * 2 + 1])};
            });
            float* to = sums + 4 * group;
            to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
        }
    }

    const GemmParams& params_;
    bool deep_, gated_;
};

// A thread's share of loading one item. `load` waits for the block to finish with the stage before.
template <class ThisStage, Loader L>
class TileLoader {
public:
    MOEBLAS_DEVICE TileLoader(const StridedGemmParams& arguments, const ThisStage& stage, const WorkTile& item)
        : arguments_(arguments),
          stage_(stage),
          expert_(item.tile.expert),
          place_(stage.place(item, 2 * threadIdx.x)),
          size_k_(place_.size_n > 0 ? arguments.params.size_k - place_.k : 0),
          reader_(arguments.weights, start(0)) {
        reader_.fetch(start(0), size_k_ > 0);
    }

    MOEBLAS_DEVICE void load(int k) {
        Run values[2];
        reader_.decode(values);
        if (k + arguments_.lead * ThisStage::kTileK < size_k_) prefetch(reader_.at() + arguments_.lead_bytes);
        reader_.advance(arguments_.stage_bytes);
        reader_.fetch(start(k + ThisStage::kTileK), k + ThisStage::kTileK < size_k_);
        __syncthreads();
        stage_.store_weights(place_, values);
    }

private:
    MOEBLAS_DEVICE RunStart start(int k) const { return {expert_, place_.row, place_.k + k}; }

    const StridedGemmParams& arguments_;
    const ThisStage& stage_;
    int expert_;
    typename ThisStage::Place place_;
    int size_k_;  // stages from this k on have no block for this thread
    BlockReader<L> reader_;
};

template <class ThisStage>
class TileLoader<ThisStage, Loader::kAny> {
public:
    MOEBLAS_DEVICE TileLoader(const StridedGemmParams& arguments, const ThisStage& stage, const WorkTile& item)
        : arguments_(arguments),
          stage_(stage),
          expert_(item.tile.expert),
          places_{stage.place(item, threadIdx.x), stage.place(item, kStridedThreads + threadIdx.x)},
          readers_{{arguments.weights, start(0, 0)}, {arguments.weights, start(1, 0)}} {}

    MOEBLAS_DEVICE void load(int k) {
        unroll<2>([&](auto i) {
            if (start(i, k + arguments_.lead * ThisStage::kTileK).count > 0)
                prefetch(readers_[i].at() + arguments_.lead_bytes);
            Run values[1];
            readers_[i].read(start(i, k), values[0]);
            readers_[i].advance(arguments_.stage_bytes);
            if (i == 0) __syncthreads();
            stage_.store_weights(places_[i], values);
        });
    }

private:
    MOEBLAS_DEVICE RunStart start(int run, int k) const { return stage_.run_at(places_[run], expert_, k); }

    const StridedGemmParams& arguments_;
    const ThisStage& stage_;
    int expert_;
    typename ThisStage::Place places_[2];
    RunReader readers_[2];
};

template <bool SplitTf32, bool Wide, Loader L>
__global__ __launch_bounds__(kStridedThreads,
                             kStridedBlocks) void strided_gemm(const __grid_constant__ StridedGemmParams arguments) {
    constexpr StridedTile kTile = strided_tile(SplitTf32, Wide);
    using ThisStage = Stage<kTile>;
    __shared__ FewList unused;
    __shared__ uint32_t input_rows[kTile.rows];
    const GemmParams& params = arguments.params;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const TileScheduler scheduler(params.work, unused, params.schedule);  // an item is a block's channels
    const ThisStage stage(arguments);
    const int warp = threadIdx.x / 32 % ThisStage::kChannelWarps;

    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        // In a small-M tile, two warps have the same channels, and half of the tokens each.
        const int most_rows = Wide ? item.tile.m : round_up(item.tile.m, SplitTf32 ? 16 : 32) / 2;
        const int first_row = threadIdx.x / 32 / ThisStage::kChannelWarps * most_rows;
        const int rows = min(item.tile.m - first_row, most_rows);
        TileLoader<ThisStage, L> loader(arguments, stage, item);
        if (threadIdx.x < item.tile.m) {
            const int position = position_of(scheduler.positions(), item.tile.first + threadIdx.x);
            input_rows[threadIdx.x] = params.pairs_per_input_row.quotient(position);
        }
        __syncthreads();
        stage.copy_tokens(stage.my_rows(input_rows), item.tile.m, 0);

        typename ThisStage::Sums sums = {};
#pragma unroll 1
        for (int k = 0; k < params.size_k; k += kTile.size_k()) {
            const auto mine = stage.my_rows(input_rows);  // now, or the read would queue behind the stores
            loader.load(k);
            stage.copy_tokens(mine, item.tile.m, k + kTile.size_k());
            asm volatile("cp.async.wait_group 1;" ::: "memory");
            __syncthreads();
            if (rows > 0) stage.multiply(warp, k, first_row, rows, sums);
        }
        if (rows <= 0) continue;
        const MTile share{item.tile.expert, item.tile.first + first_row, rows};
        Epilogue(params, share, scheduler.positions(), item.first_n_tile * kTile.n_tiles + warp / 4, warp % 4, 1)
            .store(sums);
    }
}

template <bool SplitTf32, bool Wide>
Kernel<StridedGemmParams> kernel_for(Loader loader) {
    using Entry = Kernel<StridedGemmParams>;
    if (loader == Loader::kQ8Blocks) return Entry{strided_gemm<SplitTf32, Wide, Loader::kQ8Blocks>};
    if (loader == Loader::kE4m3Blocks) return Entry{strided_gemm<SplitTf32, Wide, Loader::kE4m3Blocks>};
    return Entry{strided_gemm<SplitTf32, Wide, Loader::kAny>};
}

}  // namespace

Kernel<StridedGemmParams> strided_gemm_kernel(bool split_tf32, bool wide, Loader loader) {
    if (split_tf32) return wide ? kernel_for<true, true>(loader) : kernel_for<true, false>(loader);
    return wide ? kernel_for<false, true>(loader) : kernel_for<false, false>(loader);
}

}  // namespace moeblas::impl::cuda
