#include "cpu/pack/weights.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "cpu/gemm/inputs.hpp"
#include "cpu/pack/packing.hpp"

namespace moeblas::impl::cpu {
namespace {

// A thread packs about a huge page at a time, so that two seldom wait for the same fault.
constexpr int64_t kPackingGrainBytes = 4 << 20;
constexpr int64_t kDequantizingGrainValues = 1 << 16;

constinit const FastPaths kNoFastPaths;

}  // namespace

CpuWeights::CpuWeights(const HostTensor& tensor, const PackOptions& options, const FastPaths& paths,
                       const Kernels& kernels, int threads)
    : tensor_(tensor), paths_(paths), kernels_(kernels), threads_(threads) {
    const int64_t steps = ceil_div(tensor.shape.columns, kStep);
    chunk_steps_ = chunk_steps(tensor.layout);
    panels_ = ceil_div(tensor.shape.rows, kPanelRows);
    chunks_ = ceil_div(steps, chunk_steps_);
    last_steps_ = static_cast<int>(steps - first_step(chunks_ - 1));
    last_stored_steps_ = stored_steps(tensor.layout, last_steps_);
    source_chunk_bytes_ = tensor.codec.bytes(chunk_steps_ * kStep);
    source_row_bytes_ = tensor.codec.bytes(tensor.shape.columns);
    last_is_whole_ =
        (chunks_ - 1) * source_chunk_bytes_ + tensor.codec.bytes(last_stored_steps_ * kStep) == source_row_bytes_;
    chunk_bytes_ = chunk_bytes(tensor.layout, chunk_steps_);
    last_bytes_ = chunk_bytes(tensor.layout, last_steps_);
    panel_bytes_ = round_up((chunks_ - 1) * chunk_bytes_ + last_bytes_, kCacheLine);
    expert_bytes_ = round_up(panels_ * panel_bytes_, options.expert_nodes.empty() ? 1 : Pages::page_bytes());
    for (int plane = 0; plane < kPlanes; ++plane) plane_step_offsets_[plane] = plane_step_offset(tensor.layout, plane);
    if (options.borrow) {
        require(options.expert_nodes.empty(), "borrowed weights stay where they are, so they take no expert_nodes");
        return;
    }

    pages_.emplace(tensor.shape.experts * expert_bytes_);
    place_on_nodes(options.expert_nodes);
    const int64_t total = tensor.shape.experts * panels_;
    Team(nullptr, threads_).for_each(total, ceil_div(kPackingGrainBytes, panel_bytes_), [&](int64_t index) {
        const int64_t next = std::min(index + 1, total - 1);
        for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
            pack_chunk(index / panels_, index % panels_, chunk, place(index / panels_, index % panels_, chunk),
                       source_memory(next / panels_, next % panels_, chunk));
        }
    });
}

CpuWeights::CpuWeights(const Layout& layout, const Shape& shape, const ChunkLoader& loader, const Kernels& kernels)
    : CpuWeights({layout, {nullptr, nullptr, 1, 0}, shape}, {.borrow = true}, kNoFastPaths, kernels, 1) {
    loader_ = &loader;
}

void CpuWeights::place_on_nodes(std::span<const int32_t> nodes) const {
    for (int64_t expert = 0; expert < std::ssize(nodes); ++expert) {
        if (nodes[expert] != -1) pages_->prefer_node(expert * expert_bytes_, expert_bytes_, nodes[expert]);
    }
}

int CpuWeights::columns(int64_t chunk) const {
    return static_cast<int>(std::min<int64_t>(chunk_steps_ * kStep, tensor_.shape.columns - first_step(chunk) * kStep));
}

const ChunkReader* CpuWeights::file_reader() const {
    const bool exists = borrowed() && paths_.blocks != nullptr && paths_.blocks->reader.stage != nullptr;
    return exists ? &paths_.blocks->reader : nullptr;
}

Chunk CpuWeights::pack_chunk(int64_t expert, int64_t panel, int64_t chunk, std::byte* to, Span ahead) const {
    if (loader_ != nullptr) {
        loader_->load(expert, panel * kPanelRows, rows(panel), first_step(chunk) * kStep, columns(chunk), to);
        return {to, steps(chunk)};
    }
    const FileRows rows = file_rows(expert, panel, chunk);
    if (paths_.blocks != nullptr) {
        Prefetch prefetch = pace(ahead, steps(chunk));
        paths_.blocks->pack({nullptr, steps(chunk), rows}, to, prefetch);
        return {to, steps(chunk)};
    }
    if (!paths_.transposition || (chunk + 1 == chunks_ && !last_is_whole_)) {
        for (int row = 0; row < kPanelRows; ++row) {
            pack_row(tensor_.layout, tensor_.codec, rows.row(row), columns(chunk), to, row);
        }
        return {to, steps(chunk)};
    }

    const Transposition& program = *paths_.transposition;
    const int stored = chunk + 1 < chunks_ ? chunk_steps_ : last_stored_steps_;
    const int units = stored / program.unit_steps;
    const auto needed = [&]<class T>(const std::vector<T>& list) {
        return Range<T>{list.data(),
                        list.data() + (units == program.units ? list.size() : list.size() / program.units * units)};
    };
    TranspositionJob job;
    job.rows = rows;
    job.row_bytes = std::min(source_chunk_bytes_, source_row_bytes_ - chunk * source_chunk_bytes_);
    job.code_loads = needed(program.code_loads);
    job.scale_loads = needed(program.scale_loads);
    job.spare_loads = needed(program.spare_loads);
    job.moves = needed(program.moves);
    job.terms = program.terms.data();
    job.code_flip = program.code_flip;
    job.scale_width = program.scale_width;
    for (int plane = 0; plane < kPlanes; ++plane) job.planes[plane] = to + plane_step_offsets_[plane] * stored;
    const int64_t loads = job.code_loads.size() + job.scale_loads.size() + job.spare_loads.size();
    job.prefetch = ahead.bytes > 0 ? ahead.data : to;
    job.prefetch_advance = ceil_div(ahead.bytes, loads * kPanelRows / TranspositionJob::kRowsPerPrefetch);
    kernels_.transpose(job);
    return {to, steps(chunk)};
}

Span CpuWeights::source_memory(int64_t expert, int64_t panel, int64_t chunk) const {
    // Interleaved gate and up have a gap of one row, which is wanted soon too. Wider gaps are not worth fetching.
    const int64_t spread = tensor_.row_stride <= source_row_bytes_ ? 1 : 2;
    if (tensor_.row_stride > 2 * source_row_bytes_) return {};
    const int64_t start = chunk * source_chunk_bytes_;
    const int64_t factor = rows(panel) * spread;
    return {tensor_.row(expert, panel * kPanelRows) + start * factor,
            std::min(source_chunk_bytes_, source_row_bytes_ - start) * factor};
}

void CpuWeights::unpack(const MutableHostTensor& to) const {
    Team(nullptr, threads_).for_each(tensor_.shape.experts * panels_, 16, [&](int64_t index) {
        const int64_t expert = index / panels_;
        const int64_t panel = index % panels_;
        for (int row = 0; row < rows(panel); ++row) {
            std::byte* out = to.row(expert, panel * kPanelRows + row);
            if (borrowed()) {
                std::memcpy(out, tensor_.row(expert, panel * kPanelRows + row), source_row_bytes_);
                continue;
            }
            for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
                unpack_row(tensor_.layout, to.codec, place(expert, panel, chunk), row, columns(chunk),
                           out + chunk * source_chunk_bytes_);
            }
        }
    });
}

void CpuWeights::dequantize(int64_t first, int64_t count, const View& to, Stream stream) const {
    const int64_t grain = ceil_div(kDequantizingGrainValues, kPanelRows * tensor_.shape.columns);
    Team(stream, threads_).for_each(count * panels_, grain, [&](int64_t index) {
        dequantize_panel(first + index / panels_, index % panels_, to, index / panels_ * tensor_.shape.rows);
    });
}

void CpuWeights::dequantize_panel(int64_t expert, int64_t panel, const View& to, int64_t first_row) const {
    const auto decode =
        kernels_.pipelines[layout_index(tensor_.layout)][static_cast<size_t>(Precision::kF32)].packed.stage;
    alignas(kCacheLine) std::byte room[kMaxChunkBytes];
    alignas(kCacheLine) std::byte stage[kStageBytes];
    alignas(kCacheLine) float values[kPanelRows][kFloatChunkColumns];
    for (int64_t index = 0; index < chunks_; ++index) {
        const Chunk chunk =
            borrowed() ? pack_chunk(expert, panel, index, room, {}) : Chunk{place(expert, panel, index), steps(index)};
        for (int step = 0; step < chunk.steps; step += kFloatChunkSteps) {
            Staging staging{chunk, step, std::min(kFloatChunkSteps, chunk.steps - step), stage};
            // Packed f32 is its own stage.
            if (decode != nullptr) decode(staging);
            kernels_.unstage({decode != nullptr ? stage : chunk.data, staging.count}, values[0], kFloatChunkColumns);
            const int count = std::min(kFloatChunkColumns, columns(index) - step * kStep);
            const int64_t column = (first_step(index) + step) * kStep;
            for (int row = 0; row < rows(panel); ++row) {
                kernels_.store(values[row], count, to.element,
                               element_at(to, first_row + panel * kPanelRows + row, column));
            }
        }
    }
}

}  // namespace moeblas::impl::cpu
