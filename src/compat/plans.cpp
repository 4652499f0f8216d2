#include "compat/plans.hpp"

#include <algorithm>

namespace moeblas::impl {
namespace {

class TableSortPlan final : public ComposedPlan<TableSortPlan, TableSortCall> {
public:
    TableSortPlan(Device& device, const SortProblem& problem) : ComposedPlan(device), sorter_(device, problem) {}

    std::string kernels() const override { return "counting sort"; }
    Sorter::Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return sorter_.lay_out(allocator, tokens);
    }

    void launch(const TableSortCall& call, const Sorter::Parts& parts, Stream stream) const {
        sorter_.sort(call.tokens, call.ids, parts, stream);
        WriteTable write = call.write;
        write.offsets = parts.offsets;
        write.positions = parts.positions;
        steps_.run(write, stream);
    }

private:
    Sorter sorter_;
};

}  // namespace

CompatKernels& compat_kernels(Device& device) {
    CompatKernels* kernels = device.compat();
    if (kernels == nullptr)
        fail(MOEBLAS_UNSUPPORTED, "{} does not have the operations of compat.h", device.info().name);
    return *kernels;
}

int64_t checked_stride(int64_t stride, int64_t least, const char* name) {
    require(stride == 0 || (stride >= least && stride <= kMaxBytes), "{} must be 0 or from {} to 2^48, but is {}", name,
            least, stride);
    return stride != 0 ? stride : least;
}

Storage checked_storage(Encoding encoding, int64_t rows, int64_t columns, bool contiguous_rows, int64_t stride,
                        const char* stride_name) {
    stride = checked_stride(stride, contiguous_rows ? columns : rows, stride_name);
    require(encoding_bits(encoding) > 4 || stride % 2 == 0, "{} must be even for a 4-bit encoding, but is {}",
            stride_name, stride);
    return {encoding, 0, contiguous_rows ? stride : 1, contiguous_rows ? 1 : stride};
}

Projection fill_packed(const WeightsSlot& slot, const OpenDevice& device, const moeblas_weights* weights,
                       const char* name) {
    require(slot.format != nullptr || weights == nullptr, "{} must be NULL: the plan takes no such packed weights",
            name);
    return slot.fill(device, weights, name, {});
}

Sorter::Parts Sorter::lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
    const auto ints = [&](int64_t rows, int64_t columns) { return allocator.take_rows(rows, columns, Element::kI32); };
    return {ints(1, problem_.experts + 1), ints(1, tokens * problem_.top_k), ints(tokens, problem_.top_k),
            ints(tokens, problem_.top_k), allocator.take(plan_->workspace_bytes(tokens))};
}

void Sorter::sort(int64_t tokens, const View& ids, const Parts& parts, Stream stream) const {
    plan_->run({tokens, {ids}, parts.offsets, parts.positions}, parts.workspace, stream);
}

StridedGemmCall Sorter::regroup(const CompatKernels& steps, const RowTable& table, const Parts& parts,
                                StridedGemmCall call, Stream stream) const {
    steps.run(ReadTable{table, problem_.experts, parts.sorted_rows, parts.ids}, stream);
    call.ids = parts.ids;
    call.table = table;
    call.sorted_rows = parts.sorted_rows;
    return call;
}

std::unique_ptr<Plan<TableSortCall>> plan_table_sort(Device& device, const SortProblem& problem) {
    return std::make_unique<TableSortPlan>(device, problem);
}

void check_capacity(const RowTable& table, int32_t experts) {
    const int64_t pairs = int64_t{table.tokens} * table.top_k;
    const int64_t blocks = (pairs + std::min<int64_t>(pairs, experts) * (table.block_rows - 1)) / table.block_rows;
    const int32_t unit = table.dialect == RowTable::kTiles ? table.block_rows : 1;
    require(table.capacity >= blocks * table.block_rows,
            "tables.capacity must be at least {} to hold any routing of {} pairs, but is {}",
            blocks * table.block_rows / unit, pairs, table.capacity / unit);
}

}  // namespace moeblas::impl
