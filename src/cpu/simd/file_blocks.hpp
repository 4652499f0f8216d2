// The kernels that read borrowed weights in a file's own order, one vector of rows and one block at a time:
//
//     row 0   | 16 bytes | 16 bytes | ...        transposed in registers       word 0   | row 0 | row 1 | ...
//     row 1   | 16 bytes | 16 bytes | ...        ---------------------->       word 1   | row 0 | row 1 | ...
//
// A lane then owns a row, as in a packed chunk, and the same arithmetic gives the same bits. An order asks for each
// word where it needs it. The steps of a block are unrolled, so the compiler makes each transposition once, and drops
// the words that nobody wants. Bound by the vector units: transposing adds about three operations for each bit of a
// code.
#pragma once

#include <algorithm>

#include "cpu/simd/block_orders.hpp"
#include "cpu/simd/decoders.hpp"
#include "cpu/simd/micro_kernels.hpp"

namespace moeblas::impl::cpu {

// One block of each of a vector of rows. Reads nothing outside it, since it may begin or end a file.
template <class Isa, int kBytes>
struct BlockWords {
    using U = typename Isa::U;

    const std::byte* const* rows;
    size_t offset;

    MOEBLAS_INLINE U operator()(int first, int index) const {
        const int start = first + index / 4 * 16;
        const int back = start + 16 > kBytes ? (start + 19 - kBytes) / 4 : 0;
        U words[4];
        Isa::transpose(rows, offset + start - 4 * back, words);
        return words[index % 4 + back];
    }
    // The rest of a word, from byte first + `byte` on.
    MOEBLAS_INLINE U from(int first, int byte) const { return (*this)(first, byte / 4) >> byte % 4 * 8; }
};

template <class Isa, class Order>
class FileBlocks {
public:
    static constexpr bool kWaitsForMemory = Order::kLayout.bits * Isa::kLanes >= 64;

    static void multiply(Tile& tile) {
        const auto* token = reinterpret_cast<const TokenStep*>(tile.inputs[0] + tile.input_offset);
        [[maybe_unused]] TokenStep reordered[kReorders ? kQuantizedChunkSteps : 1];
        if constexpr (kReorders) {
            for (int step = tile.weights.begin; step < tile.weights.end; ++step) {
                reordered[step] = token[step];
                reorder(token[step].codes, reordered[step].codes, std::make_integer_sequence<int, 16>());
            }
            token = reordered;
        }
        Prefetch prefetch = tile.prefetch;
#pragma GCC unroll 1
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            F sums[1][1] = {{load<F>(tile.sums + row)}};
            for_each_step(tile.weights, row, [&](Words block, size_t first, int step) MOEBLAS_INLINE_LAMBDA {
                if (step % kPrefetchSteps == 0) prefetch_step<Isa, streams_of<FileBlocks>()>(prefetch, kPrefetchSteps);
                const TokenStep* const tokens[] = {token + first * step_records(Decoder::kForm)};
                add_step<Isa>(OneTokenDecoder{Decoder(Planes{block}), block}, tokens, step, sums);
            });
            store(tile.sums + row, sums[0][0]);
        }
        tile.prefetch.next = prefetch.next;
    }

    static void stage(Staging& job) { stage_to(job, job.stage); }
    template <SignOrder kSigns = SignOrder::kPacked>
    [[gnu::noinline]] static void pack(const Chunk& file, std::byte* __restrict chunk, Prefetch& ahead) {
        constexpr int kPasses = kPanelRows / Isa::kLanes;
        Prefetch prefetch = ahead;
        const int steps = round_up(file.steps, kSteps);
#pragma GCC unroll 1
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            const Rows rows(file, row);
            for (int block = 0; block < steps / kSteps; ++block) {
                if (block % ceil_div(kPasses, kSteps) == 0) prefetch_step<Isa>(prefetch, ceil_div(kSteps, kPasses));
                [&]<int... kPlane>(std::integer_sequence<int, kPlane...>) MOEBLAS_INLINE_LAMBDA {
                    (pack_plane<kPlane, kSigns>(rows.block(block), block, steps, row, chunk), ...);
                }
                (std::make_integer_sequence<int, kPlanes>());
            }
        }
        ahead.next = prefetch.next;
    }

private:
    using F = typename Isa::F;
    using U = typename Isa::U;
    using Words = BlockWords<Isa, Order::kBytes>;
    static constexpr Layout kLayout = Order::kLayout;
    static constexpr int kSteps = Order::kSteps;
    // A digit in base 3 is (3 * its fraction - the next fraction) / 256. Where a dot product takes whole bytes, two of
    // those cost less than finding the digits.
    static constexpr bool kTelescopes = Order::kHasFractions && code_form<Isa>(kLayout).largest == 255;
    static constexpr int kPrefetchSteps = kLayout.bits <= 2 ? std::min(kSteps, 4) : 1;  // a step has too few bytes
    static constexpr bool kReorders = requires { Order::column_at(0); };

    // Stands in for ChunkPlanes, in a chunk of one block.
    struct Planes {
        Words block;

        MOEBLAS_INLINE U codes(size_t step, int quad, int /*vector*/) const { return Order::codes(block, step, quad); }
        template <int kPlane>
        MOEBLAS_INLINE U integers(size_t index, int /*vector*/) const {
            return Order::cell(block, kPlane, index);
        }
        template <int kPlane>
        MOEBLAS_INLINE F floats(size_t index, int /*vector*/) const {
            if constexpr (Order::kLoneHalf >= 0 && requires { Isa::gather_halves(nullptr, 0); }) {
                return Isa::gather_halves(block.rows, block.offset + Order::kLoneHalf);
            }
            const U bits = Order::cell(block, kPlane, index);
            return cell_width(kLayout, kPlane) == 2 ? Isa::from_halves(bits) : as<F>(bits);
        }
    };
    using Decoder = PackedCodes<Isa, kLayout, Planes>;

    // Takes the shortcuts that a stage cannot.
    struct OneTokenDecoder : Decoder {
        // Two steps of bit pairs share a nibble, and so a shift.
        MOEBLAS_INLINE int raised(size_t step) const {
            return kTelescopes ? 8 : Order::kHasBitPairs ? step % 2 * 2 : 0;
        }
        MOEBLAS_INLINE OneTokenDecoder remainders() const requires(kTelescopes) { return {*this, block, 1}; }
        MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const {
            if constexpr (Order::kHasBitPairs) {
                static_assert(Decoder::kForm.largest >= 12);
                return Order::codes(block, step, quad, raised(step));
            } else if constexpr (kTelescopes) {
                return Order::fractions(block, step, quad, later);
            } else if constexpr (kReorders) {
                return Order::reordered_codes(block, step, quad);
            } else {
                return Decoder::codes(step, quad, vector);
            }
        }

        Words block;
        int later = 0;  // digits
    };

    template <int... kPlace>
    MOEBLAS_INLINE static void reorder(const int8_t* from, int8_t* to,
                                       std::integer_sequence<int, kPlace...> /*half a step*/) {
        using Bytes = VectorOf<int8_t, 16>::Type;
        const auto low = load<Bytes>(from), high = load<Bytes>(from + 16);
        store(to, __builtin_shufflevector(low, high, Order::column_at(kPlace)...));
        store(to + 16, __builtin_shufflevector(low, high, Order::column_at(16 + kPlace)...));
    }

    struct Rows {
        MOEBLAS_INLINE Rows(const Chunk& chunk, int row) {
            if (row + Isa::kLanes - 1 <= chunk.rows.last) [[likely]] {
                const std::byte* start = chunk.rows.first + row * chunk.rows.stride;
                MOEBLAS_UNROLL for (int lane = 0; lane < Isa::kLanes; ++lane, start += chunk.rows.stride) starts[lane] =
                    start;
            } else {
                MOEBLAS_UNROLL for (int lane = 0; lane < Isa::kLanes; ++lane) starts[lane] = chunk.rows.row(row + lane);
            }
        }
        MOEBLAS_INLINE Words block(size_t index) const { return {starts, index * Order::kBytes}; }

        const std::byte* starts[Isa::kLanes];
    };

    // Calls visit(a block, its first step in the chunk, a step of the block). Only a step with outliers, or the end of
    // a row that stops inside a group, is not part of a whole block.
    template <class Visit>
    MOEBLAS_INLINE static void for_each_step(const Chunk& chunk, int row, Visit visit) {
        const Rows rows(chunk, row);
        const size_t end = chunk.end;
        size_t next = chunk.begin;
        for (size_t block = next / kSteps; next + kSteps <= end; ++block, next += kSteps) {
            MOEBLAS_UNROLL for (int step = 0; step < kSteps; ++step) visit(rows.block(block), next, step);
        }
        for (; kSteps > 1 && next < end; ++next) visit(rows.block(next / kSteps), next - next % kSteps, next % kSteps);
    }

    // Only as a parameter does __restrict tell GCC that a store leaves the words that it has transposed as they are.
    [[gnu::noinline]] static void stage_to(Staging& job, std::byte* __restrict stage) {
        Prefetch prefetch = job.prefetch;
#pragma GCC unroll 1
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            for_each_step(job.chunk, row, [&](Words block, size_t first, int step) MOEBLAS_INLINE_LAMBDA {
                using Staged = StagedCodes<Isa, Decoder::kForm>;
                prefetch_step<Isa>(prefetch);
                Staged::write(Decoder(Planes{block}), step, 0, stage + Staged::at(first + step, 0, 0) + 4 * row);
            });
        }
        job.prefetch.next = prefetch.next;
    }

    MOEBLAS_INLINE static U cell_of_codes(Words words, int step, int cell) {
        constexpr CodeField kLow = low_field(kLayout), kHigh = high_field(kLayout);
        const CodeField field = cell < kLow.width ? kLow : kHigh;
        U bits{};
        MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
            if (field.cell(quad) != cell) continue;
            bits |= block_orders::bits(Order::codes(words, step, quad), field.position + kLayout.code_shift(),
                                       field.width, field.shift(quad));
        }
        return bits;
    }

    template <int kPlane, SignOrder kSigns>
    MOEBLAS_INLINE static void pack_plane(Words words, int block, int steps, int row, std::byte* chunk) {
        constexpr int kWidth = cell_width(kLayout, kPlane);
        constexpr int kCells = cell_count(kLayout, kPlane, kSteps);
        constexpr int kOffset = plane_step_offset(kLayout, kPlane);
        std::byte* const to = chunk + kOffset * steps + (block * kCells * kPanelRows + row) * kWidth;
        if constexpr (kPlane == kCodes && kLayout.codes != Codes::kGrid) {
            MOEBLAS_UNROLL for (int step = 0; step < kSteps; ++step) {
                MOEBLAS_UNROLL for (int cell = 0; cell < kLayout.bits; ++cell)
                    store(to + (step * kLayout.bits + cell) * kWordCell, cell_of_codes(words, step, cell));
            }
            return;
        }
        MOEBLAS_UNROLL for (int cell = 0; cell < kCells; ++cell) {
            U bits = Order::cell(words, kPlane, cell);
            if constexpr (kPlane == kCodes && kSigns == SignOrder::kPacked && has_signs(kLayout)) {
                if ((cell + 1) % GridOrder(kLayout).cells == 0) bits = block_orders::pack_signs<kLayout>(bits);
            }
            store_cell<Isa, kWidth>(to + cell * kPanelRows * kWidth, bits);
        }
    }
};

}  // namespace moeblas::impl::cpu
