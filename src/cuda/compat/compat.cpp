#include "cuda/compat/compat.hpp"

#include <algorithm>

#include "cuda/compat/params.hpp"
#include "cuda/launch/launchers.hpp"
#include "cuda/pack/weights.hpp"

namespace moeblas::impl::cuda {
namespace {

// L2 is asked for weights this many stages before they are decoded.
constexpr int kLeadStages = 2;

// Whether each `run` neighbouring elements share a scale. The matrix is `rows` by `columns`, and runs along its rows
// start anew at `seam`.
bool shares_scales(const StridedMatrix& matrix, int run, int64_t rows, int64_t columns, int64_t seam) {
    const ScaleTable& scales = matrix.scales;
    if (!scales) return true;
    if (matrix.storage.runs_along_k()) return scales.depth % run == 0 || scales.depth >= columns;
    return (scales.rows % run == 0 && seam % run == 0) || scales.rows >= rows;
}

Source as_source(const StridedMatrix& matrix, int64_t rows, int64_t columns, int64_t seam = 0) {
    const Source::Scaling scaling =
        shares_scales(matrix, kRun, rows, columns, seam) ? Source::kByRun : Source::kByElement;
    return {matrix, reinterpret_cast<const uint8_t*>(matrix.address.pointer()) + matrix.bytes,
            matrix.scales ? scaling : Source::kNone, matrix.scales.rows, matrix.scales.depth};
}

// The best that the strides allow. All loaders give the same bits.
Loader best_loader(const StridedGemmProblem& problem) {
    const Storage& storage = problem.storage;
    const bool deep = storage.runs_along_k();
    const int64_t stride = deep ? storage.row_stride : storage.depth_stride;
    if ((deep ? problem.k : problem.n) % 32 != 0) return Loader::kAny;
    if (storage.encoding == Encoding::kQ8Blocks && stride % kQ8BlockValues == 0) return Loader::kQ8Blocks;
    const bool aligned = stride % 16 == 0 && storage.expert_stride % 16 == 0;
    return storage.encoding == Encoding::kE4m3 && aligned ? Loader::kE4m3Blocks : Loader::kAny;
}

class StridedGemmPlan final : public WorkspacePlan<StridedGemmPlan, StridedGemmCall> {
public:
    StridedGemmPlan(const DeviceContext& device, const StridedGemmProblem& problem)
        : device_(device), problem_(problem) {
        if (problem.quantized_input()) {
            device.load(q8_1_kernel(problem.packed()));
            return;
        }
        for (const bool wide : {false, true}) {
            const StridedTile tile = strided_tile(split_tf32(), wide);
            for (const Loader loader : {Loader::kAny, best_loader(problem)}) {
                device.load(strided_gemm_kernel(split_tf32(), wide, loader),
                            std::max(tile.shared_bytes(true), tile.shared_bytes(false)));
            }
        }
    }

    std::string kernels() const override {
        if (problem_.quantized_input())
            return problem_.packed() ? "int8 mma on packed q4_0" : "int8 mma on q4_0 planes";
        return split_tf32() ? "split tf32 mma on weights in place" : "bf16 mma on weights in place";
    }

    struct Parts {
        TileList list;
        int32_t* positions;
        View spare;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const MoeShape shape = shape_of(tokens);
        return {problem_.dense() ? TileList{} : Sorter::take(allocator, shape),
                allocator.take<int32_t>(problem_.dense() ? 0 : shape.pairs()),
                take_rows(allocator, problem_.quantized_input() ? 0 : input_rows(tokens), problem_.k,
                          operand_element(split_tf32() ? Precision::kF32 : problem_.precision))};
    }

    void launch(const StridedGemmCall& call, const Parts& parts, Stream stream) const {
        const Queue queue(device_, stream);
        if (problem_.quantized_input()) return run_q8_1(queue, call, parts);

        const MoeShape shape = shape_of(call.tokens);
        const bool wide = shape.pairs() > int64_t{strided_tile(split_tf32(), false).rows} * shape.experts;
        const StridedTile tile = strided_tile(split_tf32(), wide);
        GemmParams params = start(queue, call, parts, tile.rows, tile.n_tiles, kStridedBlocks);
        View in = call.x;
        if (params.size_k > 0 && !is_readable(in, parts.spare.element)) {
            queue.launch(convert_kernel(), row_grid(input_rows(call.tokens), params.size_k),
                         Convert{in, parts.spare, params.size_k});
            in = parts.spare;
        }
        params.in = in.address.pointer();
        params.in_row_bytes = static_cast<uint32_t>(in.stride * element_bytes(in.element));
        const Storage& storage = problem_.storage;
        const int64_t seam = problem_.gated ? problem_.n : 0;
        const int64_t stage_bytes = tile.size_k() * storage.depth_stride / 32 * bytes_of_32(storage.encoding);
        const int lead = kLeadStages;
        const Loader best = best_loader(problem_);
        const bool suits =
            best != Loader::kE4m3Blocks || (reinterpret_cast<uintptr_t>(params.weights) % 16 == 0 &&
                                            shares_scales(call.weights, 2 * kRun, seam + problem_.n, problem_.k, seam));
        queue.launch(strided_gemm_kernel(split_tf32(), wide, suits ? best : Loader::kAny),
                     {dim3(params.schedule.grid.value()), kStridedThreads, tile.shared_bytes(storage.runs_along_k())},
                     StridedGemmParams{params, as_source(call.weights, seam + problem_.n, problem_.k, seam),
                                       stage_bytes, lead, lead * stage_bytes});
    }

private:
    // A gated ReLU² cubes its inputs, and with them rounded to bf16 its largest results would miss the error bar.
    bool split_tf32() const {
        return problem_.precision == Precision::kF32 ||
               (problem_.gated && problem_.activation.function == Activation::kReluSquared);
    }
    MoeShape shape_of(int64_t tokens) const { return {tokens, problem_.top_k, problem_.experts}; }
    int64_t input_rows(int64_t tokens) const { return problem_.input_per_pair ? tokens * problem_.top_k : tokens; }

    // Makes the work list. `blocks` is how many share an SM.
    GemmParams start(const Queue& queue, const StridedGemmCall& call, const Parts& parts, int rows, int n_tiles,
                     int blocks) const {
        const MoeShape shape = shape_of(call.tokens);
        const auto size_n = static_cast<int32_t>(problem_.n);
        // Only the gate's presence is read, and it must hold even at alpha = 0, where there are no weights.
        static constexpr uint8_t kPresent = 0;
        GemmParams params{
            .weights = reinterpret_cast<const uint8_t*>(call.weights.address.pointer()),
            .gate = problem_.gated ? &kPresent : nullptr,
            .strips = ceil_div(size_n, kStripN),
            .size_n = size_n,
            .size_k = call.alpha != 0 ? static_cast<int32_t>(problem_.k) : 0,
            .pairs_per_input_row = problem_.input_per_pair ? 1 : shape.top_k,
            .work = make_work(shape, parts.list, rows),
            .epilogue = {.out = call.y,
                         .bias = call.bias,
                         .gate_bias = call.gate_bias,
                         .activation = problem_.activation,
                         .alpha = call.alpha,
                         .beta = call.beta},
        };
        params.epilogue.common = is_common(params.epilogue, problem_.gated, size_n);
        const int items = ceil_div(params.total_n_tiles(), n_tiles);
        const int64_t tiles = problem_.dense() ? ceil_div(shape.pairs(), rows) : shape.most_tiles(rows);
        params.schedule = {1, items, std::min(tiles * items, int64_t{blocks} * device_.sm_count)};
        if (!problem_.dense()) Sorter::list(params.work, {call.ids}, parts.positions, queue);
        return params;
    }

    void run_q8_1(const Queue& queue, const StridedGemmCall& call, const Parts& parts) const {
        GemmParams params = start(queue, call, parts, kQ81BlockM, kQ81NTiles, kQ81Blocks);
        if (problem_.packed()) {
            params.weights = static_cast<const PackedWeights*>(call.packed)->data();
            params.strip_bytes = Geometry(kUint4Direct).strip_bytes(problem_.k);
        }
        queue.launch(q8_1_kernel(problem_.packed()), {dim3(params.schedule.grid.value()), kQ81Threads},
                     Q81GemmParams{params, reinterpret_cast<const uint16_t*>(call.weights.scales.address.pointer()),
                                   call.quantized, call.sorted_rows.row<const int32_t>(0)});
    }

    const DeviceContext& device_;
    StridedGemmProblem problem_;
};

class CudaCompatKernels final : public CompatKernels {
public:
    explicit CudaCompatKernels(const DeviceContext& device) : device_(device) {
        device.load(write_table_kernel());
        device.load(read_table_kernel());
        device.load(quantize_q8_1_kernel());
        device.load(widen_kernel());
        device.load(scatter_kernel());
    }

    std::unique_ptr<Plan<StridedGemmCall>> plan(const StridedGemmProblem& problem) override {
        return std::make_unique<StridedGemmPlan>(device_, problem);
    }

    void run(const WriteTable& step, Stream stream) const override {
        const int64_t clearing = std::min(step.clear_bytes / (64 * kRowThreads), int64_t{8} * device_.sm_count);
        const auto blocks = static_cast<unsigned>(std::max<int64_t>(step.experts, clearing));
        Queue(device_, stream).launch(write_table_kernel(), {dim3(blocks), kRowThreads}, step);
    }

    void run(const ReadTable& step, Stream stream) const override {
        const int64_t pairs = int64_t{step.table.tokens} * step.table.top_k;
        const int64_t blocks = std::min<int64_t>(ceil_div(pairs, kReadTablePairs), kReadTableBlocks);
        Queue(device_, stream).launch(read_table_kernel(), {dim3(static_cast<unsigned>(blocks)), kSortThreads}, step);
    }

    void run(const QuantizeQ81& step, Stream stream) const override {
        Queue(device_, stream).launch(quantize_q8_1_kernel(), row_grid(step.table.capacity, step.columns), step);
    }

    void run(const Widen& step, Stream stream) const override {
        constexpr int kMostAlongY = 65535;
        const bool deep = step.from.storage.runs_along_k();
        const dim3 blocks(static_cast<unsigned>(ceil_div(int64_t{step.rows}, deep ? 1 : kRun)),
                          std::min(ceil_div(step.columns, kWidenThreads * (deep ? kRun : 1)), kMostAlongY));
        Queue(device_, stream)
            .launch(widen_kernel(), {blocks, kWidenThreads},
                    WidenSource{as_source(step.from, step.rows, step.columns), step.rows, step.columns, step.to});
    }

    void run(const Scatter& step, Stream stream) const override {
        const int64_t rows = int64_t{step.tokens} * (step.combine ? 1 : step.top_k);
        Queue(device_, stream).launch(scatter_kernel(), row_grid(rows, step.columns), step);
    }

private:
    const DeviceContext& device_;
};

}  // namespace

std::unique_ptr<CompatKernels> make_compat_kernels(const DeviceContext& device) {
    return std::make_unique<CudaCompatKernels>(device);
}

}  // namespace moeblas::impl::cuda
