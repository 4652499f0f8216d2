// Checks the views and buffers of a hot call: their types, sizes, alignment and overlaps.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "backend/compat/operands.hpp"
#include "layout/planes.hpp"
#include "moeblas/core.h"

namespace moeblas::impl {

// A view that has been checked, and the memory that it spans.
struct Operand : View {
    const char* name;
    int64_t bytes;
    bool has_gaps;
    const void* handle;  // of its buffer; null among pointers, which are all in one space
    uintptr_t start;     // in that buffer or space
};

enum class Holds : uint8_t { kAnyFloat, kF32, kI32 };

// What a device's addresses are: pointers, or handles. A handle says nothing of where its buffer lies, and two buffers
// never overlap.
class AddressSpace {
public:
    static constexpr AddressSpace pointers() { return AddressSpace(false); }
    static constexpr AddressSpace handles() { return AddressSpace(true); }

    // An operand with no elements may be left out, even if it is not optional.
    Operand view(const moeblas_view& view, Holds holds, int64_t rows, int64_t columns, const char* name) const;
    Operand optional_view(const moeblas_view& view, Holds holds, int64_t rows, int64_t columns, const char* name) const;

    // A buffer that must hold `count` things of `size` bytes, and is aligned to one.
    Operand array(const moeblas_buffer& buffer, int64_t count, int64_t size, const char* name) const;
    Operand optional_array(const moeblas_buffer& buffer, int64_t count, int64_t size, const char* name) const;
    // The operand's view is the matrix itself if that has contiguous rows of floats.
    Operand matrix(const moeblas_buffer& buffer, const Storage& storage, const Shape& shape, const char* name) const;

    // The aligned start of a caller's workspace, which must hold with_slack(bytes).
    Address workspace(const moeblas_buffer& buffer, int64_t bytes, int64_t tokens) const;

private:
    explicit constexpr AddressSpace(bool has_handles) : has_handles_(has_handles) {}
    Operand place(const View& view, int64_t alignment, int64_t bytes, bool has_gaps, const char* name) const;
    Operand place_in(const moeblas_buffer& buffer, View view, int64_t alignment, int64_t bytes, bool has_gaps,
                     const char* name) const;

    bool has_handles_;
};

// What callers are told: a back end's need, and room to align it.
int64_t with_slack(int64_t workspace_bytes);

// Refuses the overlaps that are certain. Views with gaps may interleave, so those count only if they start together.
void check_apart(const Operand& output, std::initializer_list<Operand> inputs);
// Likewise, but an input may be the very same matrix as the output.
void check_apart_or_same(const Operand& output, std::initializer_list<Operand> inputs);

// The operands with a row for each token, which moeblas_moe_args and moeblas_layer_args have in common.
struct TokenViews {
    Operand x, ids, routing_weights, addend, y;
};

template <class Args>
TokenViews checked_token_views(AddressSpace memory, const Args& args, int64_t hidden, int32_t top_k, bool needs_ids) {
    const TokenViews views{
        memory.view(args.x, Holds::kAnyFloat, args.tokens, hidden, "x"),
        needs_ids ? memory.view(args.ids, Holds::kI32, args.tokens, top_k, "ids")
                  : memory.optional_view(args.ids, Holds::kI32, args.tokens, top_k, "ids"),
        memory.optional_view(args.routing_weights, Holds::kF32, args.tokens, top_k, "routing_weights"),
        memory.optional_view(args.addend, Holds::kAnyFloat, args.tokens, hidden, "addend"),
        memory.view(args.y, Holds::kAnyFloat, args.tokens, hidden, "y"),
    };
    check_apart(views.y, {views.ids, views.routing_weights});
    check_apart_or_same(views.y, {views.x, views.addend});
    return views;
}

}  // namespace moeblas::impl
