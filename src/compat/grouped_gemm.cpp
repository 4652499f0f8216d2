// The grouped GEMM of moeblas/compat.h, with its sorter, its quantizer and its planes.
#include <limits>

#include "compat/plans.hpp"
#include "formats/nibble_planes.hpp"
#include "reference/compat.hpp"

namespace moeblas::impl {
namespace {

constexpr int kBlock = 32;

CheckedTable checked_tiles(AddressSpace memory, const moeblas_tile_tables& tables, int64_t tokens,
                           const SortProblem& problem, bool has_experts = true) {
    const int64_t tiles =
        tables.capacity != 0 ? tables.capacity : tokens * problem.top_k / MOEBLAS_TILE_ROWS + problem.experts;
    check_range(tiles, 1, std::numeric_limits<int32_t>::max() / MOEBLAS_TILE_ROWS, "tables.capacity");
    const int64_t used = tokens > 0 ? tiles : 0;
    const Operand rows = memory.array(tables.positions, used * MOEBLAS_TILE_ROWS, 4, "tables.positions");
    const Operand experts = memory.array(tables.experts, has_experts ? used : 0, 2, "tables.experts");
    const Operand count = memory.array(tables.count, 1, 4, "tables.count");
    return {{RowTable::kTiles, MOEBLAS_TILE_ROWS, static_cast<int32_t>(used * MOEBLAS_TILE_ROWS),
             static_cast<int32_t>(tokens), problem.top_k, rows.address, experts.address, count.address},
            rows,
            experts,
            count};
}

struct CheckedPlanes {
    Operand codes, scales, sums;

    CheckedPlanes(AddressSpace memory, const moeblas_q8_1_planes& planes, int64_t rows, int64_t columns)
        : codes(memory.array(planes.codes, rows * columns / 16, 16, "planes.codes")),
          scales(memory.array(planes.scales, rows * columns / kBlock, 2, "planes.scales")),
          sums(memory.array(planes.sums, rows * columns / kBlock, 2, "planes.sums")) {}

    QuantizedRows rows() const { return {codes.address, scales.address, sums.address}; }
};

void check_depth(int64_t k, const char* name) {
    check_range(k, 1, kMaxWidth, name);
    require(k % kBlock == 0, "{} must be a multiple of {}, but is {}", name, kBlock, k);
}

struct SortTilesOperation {
    using Call = TableSortCall;
    static constexpr const char* kName = "sort_tiles";
    static constexpr bool kWritesTables = true;
    int32_t top_k;
    SortProblem problem;

    explicit SortTilesOperation(const moeblas_sort_desc& desc) : top_k(desc.top_k), problem{desc.experts, desc.top_k} {
        check_pairs(desc.experts, desc.top_k);
    }

    std::unique_ptr<Plan<Call>> compose(Device& device) const { return plan_table_sort(device, problem); }

    Call call(const OpenDevice& device, const moeblas_sort_tiles_args& args) const {
        const AddressSpace memory = device.memory;
        const Operand ids = memory.view(args.ids, Holds::kI32, args.tokens, top_k, "ids");
        const auto [table, rows, experts, count] = checked_tiles(memory, args.tables, args.tokens, problem);
        check_capacity(table, problem.experts);
        check_apart(rows, {ids, experts, count});
        check_apart(experts, {ids, count});
        check_apart(count, {ids});
        return {args.tokens, ids, {.experts = problem.experts, .table = table}};
    }
};

struct QuantizeCall {
    int64_t tokens;
    QuantizeQ81 step;
};

class QuantizePlan final : public Plan<QuantizeCall> {
public:
    explicit QuantizePlan(Device& device) : steps_(compat_kernels(device)) {}

    int64_t workspace_bytes(int64_t /*tokens*/) const override { return 0; }
    std::string kernels() const override { return "q8_1 rows"; }
    void run(const QuantizeCall& call, Address /*workspace*/, Stream stream) const override {
        steps_.run(call.step, stream);
    }

private:
    const CompatKernels& steps_;
};

struct QuantizeOperation {
    using Call = QuantizeCall;
    static constexpr const char* kName = "quantize_q8_1";
    int32_t top_k;
    moeblas_grouped_gemm_desc desc;

    explicit QuantizeOperation(const moeblas_grouped_gemm_desc& given) : top_k(given.top_k), desc(given) {
        check_pairs(desc.experts, desc.top_k);
        check_depth(desc.k, "k");
    }

    static std::unique_ptr<Plan<Call>> compose(Device& device) { return std::make_unique<QuantizePlan>(device); }

    Call call(const OpenDevice& device, const moeblas_quantize_q8_1_args& args) const {
        const AddressSpace memory = device.memory;
        if (args.tokens == 0) return {};
        const int32_t pairs_per_row = desc.input_per_pair != 0 ? 1 : top_k;
        const Operand x = memory.view(args.x, Holds::kAnyFloat, args.tokens * top_k / pairs_per_row, desc.k, "x");
        const CheckedTable tiles = checked_tiles(memory, args.tables, args.tokens, {desc.experts, top_k}, false);
        const CheckedPlanes planes(memory, args.planes, tiles.table.capacity, desc.k);
        check_apart(planes.codes, {x, tiles.rows, tiles.count, planes.scales, planes.sums});
        check_apart(planes.scales, {x, tiles.rows, tiles.count, planes.sums});
        check_apart(planes.sums, {x, tiles.rows, tiles.count});
        return {args.tokens, {tiles.table, x, pairs_per_row, static_cast<int32_t>(desc.k), planes.rows()}};
    }
};

struct GroupedCall {
    int64_t tokens;
    RowTable table;
    StridedGemmCall gemm;
};

class GroupedPlan final : public ComposedPlan<GroupedPlan, GroupedCall> {
public:
    GroupedPlan(Device& device, const StridedGemmProblem& problem)
        : ComposedPlan(device), sorter_(device, {problem.experts, problem.top_k}), gemm_(steps_.plan(problem)) {}

    std::string kernels() const override { return gemm_->kernels(); }

    struct Parts {
        Sorter::Parts groups;
        Address workspace;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {sorter_.lay_out(allocator, tokens), allocator.take(gemm_->workspace_bytes(tokens))};
    }

    void launch(const GroupedCall& call, const Parts& parts, Stream stream) const {
        const StridedGemmCall gemm = sorter_.regroup(steps_, call.table, parts.groups, call.gemm, stream);
        gemm_->run(gemm, parts.workspace, stream);
    }

private:
    Sorter sorter_;
    std::unique_ptr<Plan<StridedGemmCall>> gemm_;
};

struct GroupedOperation {
    using Call = GroupedCall;
    static constexpr const char* kName = "grouped_gemm";
    int32_t top_k;
    StridedGemmProblem strided;
    WeightsSlot weights;

    explicit GroupedOperation(const moeblas_grouped_gemm_desc& desc) : top_k(desc.top_k) {
        check_pairs(desc.experts, desc.top_k);
        check_range(desc.n, 1, kMaxWidth, "n");
        check_depth(desc.k, "k");
        strided = {.experts = desc.experts,
                   .top_k = top_k,
                   .n = desc.n,
                   .k = desc.k,
                   .storage = {Encoding::kNibbleWords},
                   .kind = desc.packed != 0 ? StridedGemmProblem::kQ81ByPacked : StridedGemmProblem::kQ81ByPlanes,
                   .input_per_pair = true};
        if (strided.packed()) weights = {MOEBLAS_Q4_0, {desc.experts, desc.n, desc.k}, "the packed type"};
    }

    std::unique_ptr<Plan<Call>> compose(Device& device) const { return std::make_unique<GroupedPlan>(device, strided); }

    Call check(AddressSpace memory, const moeblas_grouped_gemm_args& args) const {
        if (args.tokens == 0) return {};
        require(!strided.packed() || (args.weight_codes.data == nullptr && args.weight_scales.data == nullptr),
                "weight_codes and weight_scales must be left out: the plan is packed");
        const int64_t values = strided.packed() ? 0 : strided.experts * strided.n * strided.k;
        const Operand codes = memory.array(args.weight_codes, values / 8, 4, "weight_codes");
        const Operand scales = memory.array(args.weight_scales, values / kBlock, 2, "weight_scales");
        const CheckedTable tiles = checked_tiles(memory, args.tables, args.tokens, {strided.experts, top_k});
        const CheckedPlanes planes(memory, args.planes, tiles.table.capacity, strided.k);
        const Operand y = memory.array(args.y, args.tokens * top_k * strided.n, 4, "y");
        check_apart(y,
                    {codes, scales, tiles.rows, tiles.experts, tiles.count, planes.codes, planes.scales, planes.sums});
        return {args.tokens,
                tiles.table,
                {.tokens = args.tokens,
                 .weights = {codes.address, codes.bytes, strided.storage, {scales.address}},
                 .y = {y.address, strided.n, Element::kF32},
                 .quantized = planes.rows()}};
    }

    Call call(const OpenDevice& device, const moeblas_grouped_gemm_args& args) const {
        Call call = check(device.memory, args);
        call.gemm.packed = fill_packed(weights, device, args.weights, "weights").weights;
        return call;
    }
};

}  // namespace
}  // namespace moeblas::impl

using namespace moeblas::impl;

moeblas_status moeblas_q4_0_to_planes(const moeblas_tensor* tensor, uint16_t* scales, uint32_t* codes) {
    return guard(__func__, [&] {
        const StoredTensor stored = checked_tensor(tensor, "tensor");
        require(stored.format->type == MOEBLAS_Q4_0, "tensor.type must be q4_0, but is {}", stored.format->name);
        to_nibble_planes(stored, &deref(scales, "scales"), &deref(codes, "codes"));
    });
}

moeblas_status moeblas_q4_0_from_planes(int64_t experts, int64_t rows, int64_t columns, const uint16_t* scales,
                                        const uint32_t* codes, void* blocks) {
    return guard(__func__, [&] {
        check_range(experts, 1, MOEBLAS_MAX_EXPERTS, "experts");
        check_range(rows, 1, kMaxWidth, "rows");
        check_depth(columns, "columns");
        from_nibble_planes({experts, rows, columns}, &deref(scales, "scales"), &deref(codes, "codes"),
                           &deref(static_cast<std::byte*>(blocks), "blocks"));
    });
}

moeblas_status moeblas_plan_sort_tiles(moeblas_device* device, const moeblas_sort_desc* desc, moeblas_plan** plan) {
    return make_plan<SortTilesOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_sort_tiles(const moeblas_plan* plan, const moeblas_sort_tiles_args* args,
                                  moeblas_buffer workspace, moeblas_stream stream) {
    return run_plan<SortTilesOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_plan_quantize_q8_1(moeblas_device* device, const moeblas_grouped_gemm_desc* desc,
                                          moeblas_plan** plan) {
    return make_plan<QuantizeOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_quantize_q8_1(const moeblas_plan* plan, const moeblas_quantize_q8_1_args* args,
                                     moeblas_buffer workspace, moeblas_stream stream) {
    return run_plan<QuantizeOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_plan_grouped_gemm(moeblas_device* device, const moeblas_grouped_gemm_desc* desc,
                                         moeblas_plan** plan) {
    return make_plan<GroupedOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_grouped_gemm(const moeblas_plan* plan, const moeblas_grouped_gemm_args* args,
                                    moeblas_buffer workspace, moeblas_stream stream) {
    return run_plan<GroupedOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_reference_grouped_gemm(const moeblas_grouped_gemm_desc* desc,
                                              const moeblas_grouped_gemm_args* args, double* result) {
    return run_oracle<GroupedOperation>(__func__, desc, args, result, reference::grouped_gemm);
}
