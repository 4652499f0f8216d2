// The launches that plans are made of.
#pragma once

#include <optional>
#include <string>

#include "backend/workspace.hpp"
#include "cuda/heuristics/tiling.hpp"

namespace moeblas::impl::cuda {

// A GPU that is current, and the stream to launch on.
class Queue {
public:
    Queue(const DeviceContext& device, void* stream)
        : device_(device), current_(device.index), stream_(static_cast<cudaStream_t>(stream)) {}

    template <class Arguments>
    void launch(Kernel<Arguments> kernel, const Grid& grid, const Arguments& arguments) const {
        device_.launch(kernel, grid, arguments, stream_);
    }
    void launch(const Launch& gemm) const { launch(gemm.kernel, gemm.grid, gemm.params); }
    const DeviceContext& device() const { return device_; }

private:
    const DeviceContext& device_;
    DeviceGuard current_;
    cudaStream_t stream_;
};

// The precision that a projection runs in, which is never kAuto. Weights that the instructions asked for cannot take
// exactly are multiplied in bf16.
Precision resolve(const DeviceContext& device, const gpu::ProjectionProblem& problem);

// For the kernels that take kRowSpan columns of a row a block.
Grid row_grid(int64_t rows, int64_t columns);
// See EpilogueParams::common.
bool is_common(const EpilogueParams& epilogue, bool gated, int size_n);
// Whether a GEMM whose operands are of this type can read `x` where it is.
bool is_readable(const View& x, Element element);

// The type of rows between kernels: bf16, or f32 for f32 precision.
Element operand_element(Precision precision);

// Rows in a workspace are padded, so that each starts on 16 bytes.
inline constexpr int kRowPadding = 8;
inline View take_rows(WorkspaceAllocator& allocator, int64_t rows, int64_t columns, Element element) {
    return allocator.take_rows(rows, columns, element, kRowPadding);
}

// Dense unless it has a list.
Work make_work(const MoeShape& shape, TileList list, int block_m);

void launch_sort(const Queue& queue, Sort sort);
void launch_reorder(const Queue& queue, int64_t pairs, const Reorder& reorder);

struct Sorter {
    explicit Sorter(const DeviceContext& /*device*/) {}
    static TileList take(WorkspaceAllocator& allocator, const MoeShape& shape);
    // These fill in the work's list: from ids, with room for their positions; or from what a caller's sort wrote.
    static void list(Work& work, const ExpertIds& ids, int32_t* positions, const Queue& queue);
    static void list(Work& work, Address offsets, Address positions, Address presence, const Queue& queue);
};

struct Combiner {
    explicit Combiner(const DeviceContext& /*device*/) {}
    // See Combine::shared.
    static void run(const gpu::Combination& step, const Queue& queue, const View& shared = {},
                    const View& shared_weights = {});
};

// Rows as a GEMM reads them.
struct Input {
    std::byte* rows;
    int64_t row_bytes;
    float* scales;  // of E4M3 rows
    InputForm form;
};
inline Input as_input(const View& view, InputForm form = InputForm::kReady) {
    return {view.address.pointer(), view.stride * element_bytes(view.element), nullptr, form};
}

// One projection, or gate and up with their activation: in one pass if they share a layout and an input, and otherwise
// in two.
class GemmLauncher {
public:
    GemmLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem);

    // As gpu/plans.hpp uses it.
    struct Rows {
        View x;
        bool per_pair = false;
    };
    struct Scratch {
        Input spare;
        View gate_values;
    };
    std::string kernels() const;
    Scratch take(WorkspaceAllocator& allocator, const MoeShape& shape, bool input_per_pair) const;
    Work schedule(const MoeShape& shape, const TileList& list) const;
    void run(const Work& work, const Rows& rows, const Projection& projection, const Projection& gate,
             const Scratch& scratch, const gpu::Output& output, const Queue& queue) const;

    // The same in parts.
    Precision precision() const { return precision_; }
    bool may_split_k() const { return device_.splits_k && precision_ == Precision::kBf16; }
    // Whether its kernel for this batch takes GemmParams::in_form, hands_over and route.
    bool serves_few(int64_t tokens) const { return precision_ == Precision::kBf16 && tokens <= kFewTokens; }
    bool has_one_pass() const { return !gate_; }
    int n_tiles() const { return ceil_div(size_n_, 2 * kStripN); }
    // A dense GEMM with too few N tiles for the SMs gets lower M tiles, and more of them.
    Work spread(Work work, int n_tiles) const;
    // Room to convert an input into. One that is `ready`, from take_rows, needs it only on the way to 8 bits.
    Input take_input(WorkspaceAllocator& allocator, int64_t rows, bool ready = false) const;
    // `x` itself if GEMMs can read it, and otherwise `spare`.
    Input input_for(const View& x, const Input& spare) const;
    // The same, once `x` is converted if it has to be.
    Input prepare_input(const Queue& queue, const View& x, const Input& spare, int64_t rows) const;
    // The same for a row a token. The GEMM itself converts the fewest.
    Input prepare_tokens(const Queue& queue, const View& x, const Input& spare, const Work& work) const;
    // Where the gate waits between two passes; left out if there is never a second.
    View take_gate_values(WorkspaceAllocator& allocator, int64_t pairs) const;

    struct Operands {
        Projection projection, gate;
        Input in;
        bool input_per_pair;
        EpilogueParams epilogue;      // the biases, the scales and the flags are filled in here
        Input gate_in = {};           // if it has its own
        std::optional<int> sms = {};  // that it may split K over, if other GEMMs run beside it
    };
    // Launches the gate's own pass, if it has one, and returns the last pass for the caller to launch.
    Launch start(const Queue& queue, const Work& work, Operands operands) const;
    // With no schedule.
    GemmParams describe_dense(int64_t tokens, const Operands& operands) const {
        return fill_in(main_, make_work({tokens}, {}, kFewTokens), operands);
    }

private:
    struct Pass {
        Layout layout;
        int32_t layout_index;
        const uint8_t* codebook;
        Kernel<GemmParams> kernel, small_m_kernel;
    };
    Pass make_pass(const Layout& layout) const;
    GemmParams fill_in(const Pass& pass, const Work& work, const Operands& operands) const;
    Launch prepare(const Pass& pass, const Work& work, const Operands& operands) const;

    const DeviceContext& device_;
    Precision precision_;
    OutlierTest outliers_;
    int32_t size_n_, size_k_;
    bool bf16_rows_;
    Pass main_;
    std::optional<Pass> gate_;
};

}  // namespace moeblas::impl::cuda
