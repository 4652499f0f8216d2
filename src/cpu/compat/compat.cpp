// The small steps around a product on strided layouts, as backend/compat/operands.hpp defines them.
#include "cpu/compat/compat.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/small_floats.hpp"
#include "cpu/compat/loaders.hpp"
#include "cpu/gemm/inputs.hpp"

namespace moeblas::impl::cpu {
namespace {

constexpr int64_t kPiece = 256;  // columns of a row that are handled at a time

template <class T>
T* array(const Address& address) {
    return View{address}.row<T>(0);
}

int32_t rows_in_use(const RowTable& table) { return table.rows_in_use(*array<const int32_t>(table.count)); }

void quantize_block(const float* x, int8_t* codes, uint16_t& scale, uint16_t& scaled_sum) {
    constexpr float kRounder = 0x1.8p23F;  // adding it rounds to an integer, with ties to even
    int32_t largest = 0;                   // compared as integers, a NaN is the largest
    for (int i = 0; i < kStep; ++i) largest = std::max(largest, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
    const auto peak = std::bit_cast<float>(largest);
    const float inverse = 127 / peak;
    int32_t sum = 0;
    const bool has_codes = std::isfinite(inverse) && std::isfinite(peak);
    for (int i = 0; i < kStep; ++i) {
        const int32_t code = std::bit_cast<int32_t>(x[i] * inverse + kRounder) & (has_codes ? 255 : 0);
        sum += codes[i] = static_cast<int8_t>(code);
    }
    scale = float_to_f16(peak / 127);
    scaled_sum = float_to_f16(peak / 127 * static_cast<float>(sum));
}

// Copies elements of 2 or 4 bytes between places that are these many bytes apart.
void copy_strided(const std::byte* from, int64_t from_stride, int count, int bytes, std::byte* to, int64_t to_stride) {
    for (int i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, bytes == 2 ? 2 : 4);
}

class CpuKernels final : public CompatKernels {
public:
    explicit CpuKernels(const Context& context) : context_(context), isa_(*context.set.kernels) {}

    std::unique_ptr<Plan<StridedGemmCall>> plan(const StridedGemmProblem& problem) override {
        return make_plan(context_, problem);
    }

    void run(const WriteTable& step, Stream stream) const override {
        constexpr int64_t kClearBytes = 1 << 18;
        team(stream).for_each(ceil_div(step.clear_bytes, kClearBytes), 1, [&](int64_t piece) {
            const int64_t start = piece * kClearBytes;
            std::memset(step.clear.pointer() + start, 0, std::min(kClearBytes, step.clear_bytes - start));
        });
        const RowTable& table = step.table;
        const auto* offsets = step.offsets.row<const int32_t>(0);
        const auto rows_of = [&](int32_t expert, bool pads) {
            const int64_t pairs = offsets[expert + 1] - offsets[expert];
            return round_up(pads ? std::max<int64_t>(pairs, 1) : pairs, table.block_rows);
        };
        int64_t padded = 0;
        for (int32_t expert = 0; expert < step.experts; ++expert) padded += rows_of(expert, true);
        const bool pads = step.pad_unused && padded <= table.capacity;
        int32_t row = 0;
        for (int32_t expert = 0; expert < step.experts; ++expert) {
            for (int64_t i = 0, rows = rows_of(expert, pads); i < rows; ++i, ++row) {
                const int64_t index = offsets[expert] + i;
                if (i % table.block_rows == 0) table.set_expert(row / table.block_rows, expert);
                write_row(step, row, index < offsets[expert + 1] ? step.positions.row<const int32_t>(0)[index] : -1);
            }
        }
        *array<int32_t>(table.count) = table.dialect == RowTable::kTiles ? row / table.block_rows : row;
    }

    void run(const ReadTable& step, Stream /*stream*/) const override {
        const RowTable& table = step.table;
        auto* ids = step.ids.row<int32_t>(0);
        auto* sorted_rows = step.sorted_rows.row<int32_t>(0);
        std::fill_n(ids, table.tokens * table.top_k, -1);
        std::fill_n(sorted_rows, table.tokens * table.top_k, -1);
        for (int32_t row = 0, rows = rows_in_use(table); row < rows; ++row) {
            const int32_t position = table.position(array<const uint32_t>(table.rows)[row]);
            const int32_t expert = position >= 0 ? table.expert(row) : -1;
            if (expert < 0 || expert >= step.experts) continue;
            ids[position] = expert;
            sorted_rows[position] = row;
        }
    }

    void run(const QuantizeQ81& step, Stream stream) const override {
        team(stream).for_each(rows_in_use(step.table), tokens_per_task(step.columns),
                              [&](int64_t row) { quantize_row(step, row); });
    }

    // A chunk of packed f32 serves both directions of a matrix, and its scales.
    void run(const Widen& step, Stream stream) const override {
        const MatrixLoader loader(isa_, step.from);
        const int64_t chunks = ceil_div(step.columns, kFloatChunkColumns);
        const int64_t grain = tokens_per_task(int64_t{kPanelRows} * kFloatChunkColumns);
        team(stream).for_each(ceil_div(int64_t{step.rows}, kPanelRows) * chunks, grain, [&](int64_t index) {
            const int64_t first = index / chunks * kPanelRows;
            const int64_t column = index % chunks * kFloatChunkColumns;
            const auto rows = static_cast<int>(std::min<int64_t>(kPanelRows, step.rows - first));
            const auto columns = static_cast<int>(std::min<int64_t>(kFloatChunkColumns, step.columns - column));
            alignas(kCacheLine) std::byte chunk[kMaxChunkBytes];
            alignas(kCacheLine) float values[kPanelRows][kFloatChunkColumns];
            loader.load(0, first, rows, column, columns, chunk);
            isa_.unstage({chunk, ceil_div(columns, kStep)}, values[0], kFloatChunkColumns);
            for (int row = 0; row < rows; ++row)
                std::copy_n(values[row], columns, step.to.row<float>(first + row) + column);
        });
    }

    void run(const Scatter& step, Stream stream) const override {
        const int32_t slots = step.combine ? step.top_k : 1;
        const int64_t rows = int64_t{step.tokens} * step.top_k / slots;
        team(stream).for_each(rows, tokens_per_task(int64_t{step.columns} * slots), [&](int64_t row) {
            const int32_t* sorted_rows = step.sorted_rows.row<const int32_t>(0) + row * slots;
            if (*std::max_element(sorted_rows, sorted_rows + slots) < 0) return;
            for (int64_t column = 0; column < step.columns; column += kPiece) scatter_piece(step, row, column);
        });
    }

private:
    Team team(Stream stream) const { return {stream, context_.threads}; }

    static void write_row(const WriteTable& step, int32_t row, int32_t position) {
        const int32_t top_k = step.table.top_k;
        array<uint32_t>(step.table.rows)[row] = step.table.entry(position);
        if (!step.weights) return;
        float& weight = step.weights.row<float>(0)[row];
        weight = position >= 0 ? 1 : 0;
        if (position >= 0 && step.routing_weights)
            weight = step.routing_weights.row<const float>(position / top_k)[position % top_k];
    }

    void quantize_row(const QuantizeQ81& step, int64_t row) const {
        const int32_t position = step.table.position(array<const uint32_t>(step.table.rows)[row]);
        const int64_t blocks = step.columns / kStep;
        int8_t* codes = array<int8_t>(step.to.codes) + row * step.columns;
        uint16_t* scales = array<uint16_t>(step.to.scales) + row * blocks;
        uint16_t* sums = array<uint16_t>(step.to.sums) + row * blocks;
        if (position < 0) {
            std::fill_n(codes, step.columns, 0);
            std::fill_n(scales, blocks, 0);
            std::fill_n(sums, blocks, 0);
            return;
        }
        for (int64_t column = 0; column < step.columns; column += kPiece) {
            const auto count = static_cast<int>(std::min(kPiece, step.columns - column));
            alignas(kCacheLine) float x[kPiece];
            isa_.load(element_at(step.x, position / step.pairs_per_row, column), step.x.element, count, x);
            for (int64_t at = column; at < column + count; at += kStep)
                quantize_block(x + (at - column), codes + at, scales[at / kStep], sums[at / kStep]);
        }
    }

    void scatter_piece(const Scatter& step, int64_t row, int64_t column) const {
        const auto count = static_cast<int>(std::min(kPiece, step.columns - column));
        const int bytes = element_bytes(step.y.element);
        std::byte* const y = element_at(step.y, row, column * step.column_stride);
        std::byte gathered[kPiece * sizeof(float)];
        std::byte* const piece = step.column_stride == 1 ? y : gathered;
        alignas(kCacheLine) float sums[kPiece] = {};
        if (step.combine) {
            for (int64_t position = row * step.top_k; position < (row + 1) * step.top_k; ++position) {
                const int32_t sorted_row = step.sorted_rows.row<const int32_t>(0)[position];
                if (sorted_row < 0) continue;
                isa_.add(step.weights ? step.weights.row<const float>(0)[sorted_row] : 1,
                         element_at(step.parts, position, column), Element::kF32, count, sums);
            }
            if (piece != y) copy_strided(y, step.column_stride * bytes, count, bytes, piece, bytes);
            isa_.add(1, piece, step.y.element, count, sums);
        } else {
            isa_.load(element_at(step.parts, row, column), Element::kF32, count, sums);
        }
        isa_.store(sums, count, step.y.element, piece);
        if (piece != y) copy_strided(piece, bytes, count, bytes, y, step.column_stride * bytes);
    }

    Context context_;
    const Kernels& isa_;
};

}  // namespace

std::unique_ptr<CompatKernels> make_compat_kernels(const Context& context) {
    return std::make_unique<CpuKernels>(context);
}

}  // namespace moeblas::impl::cpu
