// Where a graph runs, on the CPU or on a card: all that the runner does differently there.
#pragma once

#include "stack.hpp"

namespace moeblas::ggml {

class Site {
public:
    virtual ~Site() = default;

    virtual const moeblas::Device& device() const = 0;
    virtual moeblas_stream stream() = 0;
    virtual Takes takes() const = 0;
    // Up to this many tokens, moeblas's router is faster than ggml's.
    virtual int64_t most_routed_tokens() const { return 0; }

    // Whether the tensor, or the one that it views, is in the plug-in's buffers.
    virtual bool owns(const Tensor& tensor) const = 0;
    bool is_read_by(const Tensor& node) const {
        return has_source(node, [&](const Tensor& source) { return owns(source); });
    }
    // Null for weights that moeblas must borrow where they lie.
    virtual const Stack* held(const Tensor& stack) const = 0;
    // Points a copy of an owned tensor's description at bytes that ggml's own kernels can read.
    virtual void make_plain(Tensor& copy) const = 0;

    // For weights that are not on the site's device: the layer that runs their block, and a step outside any such
    // block.
    virtual std::optional<Cache::Layer> cached(const Block& /*block*/) const { return std::nullopt; }
    virtual bool is_remote(const Tensor& /*node*/) const { return false; }
    virtual void compute_remotely(const Tensor& /*node*/) {}

    // Runs nodes on ggml's own kernels.
    virtual void compute(Graph part) = 0;
    // Before a product by experts: an id of -1 names no expert, and its row is zero.
    virtual void clear_absent_rows(const Tensor& product) = 0;
    // Both have the same shape, in f32 with no gaps.
    virtual void copy(const void* from, const Tensor& to) = 0;
};

}  // namespace moeblas::ggml
