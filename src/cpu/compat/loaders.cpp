#include "cpu/compat/loaders.hpp"

#include <algorithm>
#include <cstring>

#include "backend/compat/kernels.hpp"
#include "base/small_floats.hpp"

namespace moeblas::impl::cpu {
namespace {

constexpr int kHalfCell = 2 * kPanelRows;
static_assert((kFloatChunkColumns + 1) * kWordCell <= kMaxChunkBytes, "a run may write beyond the last cell");

void prefetch_line(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Copies the `rows` values of `count` cells, and asks for the same of the next panel.
template <int kCellBytes>
void copy_cells(const std::byte* from, int64_t stride, int rows, int count, std::byte* to) {
    for (int cell = 0; cell < count; ++cell, from += stride, to += kCellBytes) {
        if (rows < kPanelRows) {
            std::memset(to, 0, kCellBytes);
            std::memcpy(to, from, rows * kCellBytes / kPanelRows);
            continue;
        }
        std::memcpy(to, from, kCellBytes);
        for (int at = 0; at < kCellBytes; at += kCacheLine) prefetch_line(from + 2 * kCellBytes - 1 - at);
    }
}

}  // namespace

void MatrixLoader::load(int64_t expert, int64_t row, int rows, int64_t column, int columns, std::byte* to) const {
    const Storage& storage = matrix_.storage;
    const int steps = ceil_div(columns, kStep);
    auto* cells = reinterpret_cast<float*>(to);
    row += first_row_;
    Runs runs{matrix_.address.pointer(), storage.encoding, storage.index(expert, row, column)};
    // What a last panel lacks is zero, since leftovers might be subnormal, and slow.
    if (storage.runs_along_k()) {
        alignas(kCacheLine) float lines[kPanelRows * kFloatChunkColumns + kStep];
        if (rows < kPanelRows || columns % kStep != 0) std::ranges::fill(lines, 0.0F);
        runs = {runs.data, runs.encoding, runs.first, storage.row_stride, rows, columns, lines, kFloatChunkColumns};
        prefetch(runs, kPanelRows * storage.row_stride);
        kernels_.widen(runs);
        kernels_.stage_rows(lines, steps, cells);
    } else {
        if (rows < kPanelRows) std::fill_n(cells, columns * kPanelRows, 0.0F);
        runs = {runs.data, runs.encoding, runs.first, storage.depth_stride, columns, rows, cells, kPanelRows};
        prefetch(runs, 2 * int64_t{kPanelRows});
        kernels_.widen(runs);
    }
    if (matrix_.scales) scale(expert, row, rows, column, columns, cells);
    std::fill(cells + columns * kPanelRows, cells + steps * kStep * kPanelRows, 0.0F);
}

// Asks for the runs that start `ahead` elements later: those of a panel to come.
void MatrixLoader::prefetch(const Runs& runs, int64_t ahead) const {
    const int64_t length = runs.length * bytes_of_32(runs.encoding) >> 5;
    for (int run = 0; run < runs.count; ++run) {
        const int64_t start = (runs.first + ahead + run * runs.stride) * bytes_of_32(runs.encoding) >> 5;
        for (int64_t at = std::min(start + length, matrix_.bytes) - 1; at >= start; at -= kCacheLine)
            prefetch_line(runs.data + at);
    }
}

void MatrixLoader::scale(int64_t expert, int64_t row, int rows, int64_t column, int columns, float* cells) const {
    const ScaleTable& table = matrix_.scales;
    int64_t offsets[kPanelRows];
    for (int64_t i = 0, span = row / table.rows, within = row % table.rows; i < rows; ++i) {
        offsets[i] = span * table.row_stride;
        if (++within == table.rows) within = 0, ++span;
    }
    const float* scales = View{table.address}.row<const float>(0) + expert * table.expert_stride;
    alignas(kCacheLine) float factors[kPanelRows] = {};
    for (int64_t at = 0, group = column / table.depth; at < columns; ++group) {
        const int64_t end = std::min<int64_t>((group + 1) * table.depth - column, columns);
        for (int i = 0; i < rows; ++i) factors[i] = scales[group * table.depth_stride + offsets[i]];
        kernels_.scale_cells(factors, static_cast<int>(end - at), cells + at * kPanelRows);
        at = end;
    }
}

void NibbleLoader::load(int64_t expert, int64_t row, int rows, int64_t column, int columns, std::byte* to) const {
    static_assert(chunk_steps(kLayout) == chunk_steps(kUint4Direct) &&
                  plane_step_offset(kLayout, kMinimums) == plane_step_offset(kUint4Direct, kPlanes));
    constexpr int kScalesAt = plane_step_offset(kLayout, kScales);
    const int steps = columns / kStep;
    std::byte* scales = to + steps * kScalesAt;
    if (packed_ != nullptr) {
        const int64_t panel = row / kPanelRows;
        const int64_t chunk = column / kStep / kQuantizedChunkSteps;
        if (packed_->borrowed()) {
            const int64_t next = std::min(panel + 1, packed_->panels() - 1);
            packed_->pack_chunk(expert, panel, chunk, to, packed_->memory(expert, next, chunk));
        } else {
            std::memcpy(to, packed_->packed(expert, panel, chunk), steps * (kScalesAt + kHalfCell));
        }
    } else {
        // A row of the plane is a cell as it stands, but for the order of its columns, which `prepare` follows.
        const int64_t line = (expert * shape_.columns + column) / kStep * shape_.rows;
        copy_cells<kWordCell>(planes_.address.pointer() + 4 * (4 * line + row), 4 * shape_.rows, rows, 4 * steps, to);
        copy_cells<kHalfCell>(planes_.scales.address.pointer() + 2 * (line + row), 2 * shape_.rows, rows, steps,
                              scales);
    }
    std::memcpy(scales + steps * kHalfCell, scales, steps * kHalfCell);
}

void NibbleLoader::prepare(const QuantizedRows& from, int64_t row, TokenStep* to) const {
    const int64_t steps = shape_.columns / kStep;
    for (int64_t index = row * steps; index < (row + 1) * steps; ++index, ++to) {
        const auto* __restrict codes = reinterpret_cast<const int8_t*>(from.codes.pointer()) + index * kStep;
        TokenStep step{.scale = f16_to_float(View{from.scales}.row<const uint16_t>(0)[index])};
        if (step.scale == 0) {
            step.scale = 1;  // with no codes: the sum still counts
        } else if (packed_ != nullptr) {
            std::memcpy(step.codes, codes, kStep);
        } else {
            for (int i = 0; i < kStep / 2; ++i) step.codes[i] = codes[2 * i], step.codes[i + 16] = codes[2 * i + 1];
        }
        const float sum = f16_to_float(View{from.sums}.row<const uint16_t>(0)[index]);
        step.terms[0] = std::bit_cast<uint32_t>(-8 * sum / step.scale);
        *to = step;
    }
}

}  // namespace moeblas::impl::cpu
