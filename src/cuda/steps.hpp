// The launches that plans are made of.
#pragma once

#include <optional>
#include <string>

#include "backend/calls.hpp"
#include "cuda/tiling.hpp"

namespace moeblas::impl::cuda {

// A card that is current, and the stream to launch on.
class Queue {
public:
    Queue(const Card& card, void* stream)
        : card_(card), current_(card.index), stream_(static_cast<cudaStream_t>(stream)) {}

    template <class Arguments>
    void launch(Kernel<Arguments> kernel, const Grid& grid, const Arguments& arguments) const {
        card_.launch(kernel, grid, arguments, stream_);
    }
    void launch(const Launch& product) const { launch(product.kernel, product.grid, product.product); }

private:
    const Card& card_;
    CurrentCard current_;
    cudaStream_t stream_;
};

// What products read: bf16, or f32 for f32 precision.
Element operand_element(Precision precision);

// Rows in a workspace, padded to 8 values so that each starts on 16 bytes.
View take_rows(Arena& arena, int64_t rows, int64_t columns, Element element);

// `x` itself if products can read it, and otherwise `spare`, which it is converted into.
View prepare_input(const Queue& queue, const View& x, const View& spare, int64_t rows, int64_t columns);

int tile_rows(const Card& card, Precision precision, const Load& load);
TileList take_tiles(Arena& arena, const Load& load);

void launch_sort(const Queue& queue, Sort sort);
void launch_combine(const Queue& queue, int64_t tokens, const Combine& combine);

// One projection, or gate and up with their activation: in one pass if they share a layout, and otherwise in two.
class Projector {
public:
    Projector(const Card& card, Precision precision, const Layout& layout, const std::optional<Layout>& gate,
              int64_t rows, int64_t columns);

    // Where the gate waits between two passes; left out if there is only one.
    View take_gate_values(Arena& arena, int64_t pairs) const;
    std::string kernels() const;

    struct Operands {
        Projection projection, gate;
        View in;
        bool input_per_pair;
        Epilogue epilogue;  // the biases and the flags are filled in here
    };
    // Launches the gate's own pass, if it has one, and returns the last pass for the caller to launch.
    Launch start(const Queue& queue, const Load& load, const Work& work, const Operands& operands) const;

private:
    struct Pass {
        Layout layout;
        Kernel<Product> kernel, thin_kernel;
    };
    Pass make_pass(const Layout& layout) const;
    Launch prepare(const Pass& pass, const Load& load, const Work& work, const Operands& operands) const;

    const Card& card_;
    Precision precision_;
    int32_t rows_, columns_;
    Pass main_;
    std::optional<Pass> gate_;
};

}  // namespace moeblas::impl::cuda
