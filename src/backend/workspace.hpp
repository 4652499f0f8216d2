// Cutting a caller's workspace into parts. One function of a plan both states its size and lays it out, so the two
// agree.
#pragma once

#include "backend/device.hpp"
#include "base/sizes.hpp"

namespace moeblas::impl {

// With no workspace, it only adds up the sizes.
class WorkspaceAllocator {
public:
    static constexpr int64_t kAlignment = 256;

    explicit WorkspaceAllocator(Address workspace = {}) : workspace_(workspace) {}

    Address take(int64_t bytes) {
        const Address part{workspace_.base, workspace_.offset + used_};
        used_ += round_up(bytes, kAlignment);
        return part;
    }
    // For devices that have pointers.
    template <class T>
    T* take(int64_t count) {
        const Address part = take(count * static_cast<int64_t>(sizeof(T)));
        return part.base != nullptr ? reinterpret_cast<T*>(part.pointer()) : nullptr;
    }
    // A matrix whose stride is a multiple of `multiple` elements.
    View take_rows(int64_t rows, int64_t columns, Element element, int64_t multiple = 1) {
        const int64_t stride = round_up(columns, multiple);
        return {take(rows * stride * element_bytes(element)), stride, element};
    }
    int64_t used() const { return used_; }

private:
    Address workspace_;
    int64_t used_ = 0;
};

// `Derived` has `lay_out(allocator, tokens)`, which returns its parts, and `launch(call, parts, stream)`.
template <class Derived, class Call>
class WorkspacePlan : public Plan<Call> {
public:
    int64_t workspace_bytes(int64_t tokens) const final {
        WorkspaceAllocator allocator;
        derived().lay_out(allocator, tokens);
        return allocator.used();
    }
    void run(const Call& call, Address workspace, Stream stream) const final {
        WorkspaceAllocator allocator(workspace);
        derived().launch(call, derived().lay_out(allocator, call.tokens), stream);
    }

private:
    const Derived& derived() const { return static_cast<const Derived&>(*this); }
};

}  // namespace moeblas::impl
