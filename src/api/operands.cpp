#include "api/operands.hpp"

#include "api/checks.hpp"
#include "backend/workspace.hpp"
#include "base/error.hpp"

namespace moeblas::impl {
namespace {

Element checked_element(int64_t type, Holds holds, const char* name) {
    if (type == MOEBLAS_I32 && holds == Holds::kI32) return Element::kI32;
    if (type == MOEBLAS_F32 && holds != Holds::kI32) return Element::kF32;
    if (type == MOEBLAS_F16 && holds == Holds::kAnyFloat) return Element::kF16;
    if (type == MOEBLAS_BF16 && holds == Holds::kAnyFloat) return Element::kBf16;
    const char* expected = holds == Holds::kAnyFloat ? "f32, f16 or bf16" : holds == Holds::kF32 ? "f32" : "i32";
    fail(MOEBLAS_INVALID_ARGUMENT, "{} must be {}, but is {}", name, expected, type_name(type));
}

bool overlap(const Operand& a, const Operand& b) {
    if (!a || !b || a.handle != b.handle) return false;
    if (a.has_gaps || b.has_gaps) return a.start == b.start;
    return a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

}  // namespace

Operand AddressSpace::place(const View& view, int64_t alignment, int64_t bytes, bool has_gaps, const char* name) const {
    const auto [base, offset] = view.address;
    require(base != nullptr, "{}.data must not be NULL", name);
    require(offset >= 0 && offset <= kMaxBytes, "{}.offset must be from 0 to 2^48, but is {}", name, offset);
    const uintptr_t start = (has_handles_ ? 0 : reinterpret_cast<uintptr_t>(base)) + offset;
    require(start % alignment == 0, "{} must be aligned to {} bytes, but is at {:#x}", name, alignment, start);
    return {view, name, bytes, has_gaps, has_handles_ ? base : nullptr, start};
}

Operand AddressSpace::place_in(const moeblas_buffer& buffer, View view, int64_t alignment, int64_t bytes, bool has_gaps,
                               const char* name) const {
    view.address = {buffer.data, buffer.offset};
    const Operand operand = place(view, alignment, bytes, has_gaps, name);
    require(buffer.bytes >= bytes, "{} must hold {} bytes, but holds {}", name, bytes, buffer.bytes);
    return operand;
}

Operand AddressSpace::view(const moeblas_view& view, Holds holds, int64_t rows, int64_t columns,
                           const char* name) const {
    if (rows == 0 || columns == 0) return {{}, name};
    require(view.data != nullptr, "{}.data must not be NULL", name);
    const Element element = checked_element(view.type, holds, name);
    const int64_t size = element_bytes(element);
    // The stride of a single row means nothing, and array libraries leave anything there.
    const int64_t stride = view.stride != 0 && rows > 1 ? view.stride : columns;
    require(stride >= columns, "{}.stride must be 0 or at least the row's {} elements, but is {}", name, columns,
            stride);
    const int64_t elements = reach(columns, rows, stride);
    require(elements <= kMaxBytes / size, "{} must span at most 2^48 bytes, but has {} rows, {} elements apart", name,
            rows, stride);
    return place({{view.data, view.offset}, stride, element}, size, elements * size, stride != columns, name);
}

Operand AddressSpace::optional_view(const moeblas_view& view, Holds holds, int64_t rows, int64_t columns,
                                    const char* name) const {
    return this->view(view, holds, view.data != nullptr ? rows : 0, columns, name);
}

Operand AddressSpace::array(const moeblas_buffer& buffer, int64_t count, int64_t size, const char* name) const {
    if (count == 0) return {{}, name};
    require(count <= kMaxBytes / size, "{} must span at most 2^48 bytes, but needs {} elements", name, count);
    return place_in(buffer, {.stride = count}, size, count * size, false, name);
}

Operand AddressSpace::optional_array(const moeblas_buffer& buffer, int64_t count, int64_t size,
                                     const char* name) const {
    return array(buffer, buffer.data != nullptr ? count : 0, size, name);
}

Operand AddressSpace::matrix(const moeblas_buffer& buffer, const Storage& storage, const Shape& shape,
                             const char* name) const {
    if (shape.rows == 0 || shape.columns == 0) return {{}, name};
    int64_t elements = 1;
    for (const auto& [count, stride] : {std::pair{shape.experts, storage.expert_stride},
                                        {shape.rows, storage.row_stride},
                                        {shape.columns, storage.depth_stride}}) {
        elements = reach(elements, count, stride);
        require(elements <= kMaxBytes / 4, "{} must span at most 2^46 elements, but takes {} steps of {}", name,
                count - 1, stride);
    }
    const bool blocks = storage.encoding == Encoding::kQ8Blocks;
    const int bits = encoding_bits(storage.encoding);
    const int64_t bytes = blocks ? ceil_div(elements, kQ8BlockValues) * kQ8BlockBytes : ceil_div(elements * bits, 8);
    const Element element = storage.encoding <= Encoding::kBf16 ? static_cast<Element>(storage.encoding) : Element{};
    static_assert(static_cast<int>(Encoding::kBf16) == static_cast<int>(Element::kBf16));
    const bool has_gaps =
        static_cast<double>(elements) > static_cast<double>(shape.experts * shape.rows) * shape.columns;
    return place_in(buffer, {{}, storage.row_stride, element}, blocks ? 2 : ceil_div(bits, 8), bytes, has_gaps, name);
}

Address AddressSpace::workspace(const moeblas_buffer& buffer, int64_t bytes, int64_t tokens) const {
    if (bytes == 0) return {};
    const int64_t held = buffer.data != nullptr ? buffer.bytes : 0;
    require(held >= with_slack(bytes), "the workspace must hold {} bytes for {} tokens, but holds {}",
            with_slack(bytes), tokens, held);
    const uintptr_t start = place_in(buffer, {}, 1, bytes, false, "workspace").start;
    return {buffer.data, buffer.offset + static_cast<int64_t>(round_up(start, WorkspaceAllocator::kAlignment) - start)};
}

int64_t with_slack(int64_t workspace_bytes) {
    return workspace_bytes > 0 ? workspace_bytes + WorkspaceAllocator::kAlignment : 0;
}

void check_apart(const Operand& output, std::initializer_list<Operand> inputs) {
    for (const Operand& input : inputs)
        require(!overlap(output, input), "{} must not overlap {}", output.name, input.name);
}

void check_apart_or_same(const Operand& output, std::initializer_list<Operand> inputs) {
    for (const Operand& input : inputs) {
        const bool same = input.start == output.start && input.stride == output.stride &&
                          element_bytes(input.element) == element_bytes(output.element);
        require(same || !overlap(output, input), "{} must be the same matrix as {} or apart from it, but overlaps it",
                output.name, input.name);
    }
}

}  // namespace moeblas::impl
