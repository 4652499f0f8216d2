// Runs a Transposition. Bound by shuffles and loads: 16 bytes of a row cost one load and about one shuffle.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

template <class Isa>
class Transposer {
public:
    static void run(TranspositionJob& job) {
        alignas(kCacheLine) std::byte spare[Transposition::kSpareCells * kWordCell];
        const int batch = job.spare_cells > 0 ? Transposition::kSpareCells / job.spare_cells : job.units;
        for (int first = 0; first < job.units; first += batch) {
            const int count = batch < job.units - first ? batch : job.units - first;
            // A few rows at a time, since all 32 may share a cache set.
#pragma GCC unroll 1
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) load_rows(job, row, first, count, spare);
            move_cells(job, first, count, spare);
        }
    }

private:
    using U = typename Isa::U;
    static constexpr int kVectors = kPanelRows / Isa::kLanes;

    MOEBLAS_INLINE static void run_loads(const Transposition::Load* load, const Transposition::Load* end,
                                         const std::byte* const* rows, int64_t offset, std::byte* __restrict cells) {
        for (; load != end; ++load) {
            U words[Transposition::kLoadCells];
            Isa::transpose(rows, offset + load->offset, words);
            std::byte* const to = cells + load->cell * kWordCell;
            const U flip = splat<U>(load->flip);
            MOEBLAS_UNROLL for (int i = 0; i < Transposition::kLoadCells; ++i) {
                store(to + i * kWordCell, words[i] ^ flip);
            }
        }
    }

    MOEBLAS_INLINE static void load_rows(TranspositionJob& job, int row, int first, int count, std::byte* spare) {
        const std::byte* rows[Isa::kLanes];
        MOEBLAS_UNROLL for (int lane = 0; lane < Isa::kLanes; ++lane) rows[lane] = job.rows[row + lane];
        Prefetch prefetch = job.prefetch;
        for (int unit = first; unit < first + count; ++unit, spare += job.spare_cells * kWordCell) {
            prefetch_step(prefetch);
            const int64_t offset = int64_t{unit} * job.unit_bytes;
            std::byte* const codes = job.planes[kCodes] + unit * job.plane_bytes[kCodes];
            run_loads(job.code_loads, job.code_loads_end, rows, offset, codes + 4 * row);
            run_loads(job.spare_loads, job.spare_loads_end, rows, offset, spare + 4 * row);
        }
        job.prefetch = prefetch;
    }

    MOEBLAS_INLINE static void move_cells(const TranspositionJob& job, int first, int count, const std::byte* spare) {
        for (int unit = first; unit < first + count; ++unit, spare += job.spare_cells * kWordCell) {
            const Transposition::Term* term = job.terms;
            for (const Transposition::Move *move = job.moves, *end = job.moves_end; move != end; ++move) {
                U cell[kVectors];
                MOEBLAS_UNROLL for (U& part : cell) part = splat<U>(move->flip);
                for (const Transposition::Term* last = term + move->terms; term != last; ++term) {
                    const U right = splat<U>(term->right);
                    const U left = splat<U>(term->left);
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                        cell[v] ^=
                            load<U>(spare + term->cell * kWordCell + v * sizeof(U)) >> right << left & term->mask;
                    }
                }
                std::byte* const to = job.planes[move->plane] + unit * job.plane_bytes[move->plane] + move->offset;
                if (move->width == 4) {
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * Isa::kLanes * 4, cell[v]);
                } else if (move->width == 2) {
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v)
                        Isa::store_shorts(to + v * Isa::kLanes * 2, cell[v]);
                } else {
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) Isa::store_bytes(to + v * Isa::kLanes, cell[v]);
                }
            }
        }
    }
};

}  // namespace moeblas::impl::cpu
