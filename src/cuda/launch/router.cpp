#include "cuda/launch/router.hpp"

#include <algorithm>
#include <vector>

#include "backend/device.hpp"

namespace moeblas::impl::cuda {

void launch_route(const Queue& queue, Route route) {
    constexpr int kSharedBytes = 48 << 10;  // what a block has without asking
    const int warp_bytes = 4 * route_shared_words(route.router);
    const int warps = std::clamp(std::min(kSharedBytes / warp_bytes, route.tokens), 1, kRouteWarps);
    route.group_size = route.router.experts / route.router.groups;
    queue.launch(route_kernel(route.router.experts),
                 {dim3(static_cast<unsigned>(ceil_div(int64_t{route.tokens}, warps))), 32 * warps, warps * warp_bytes},
                 route);
}

RouterLauncher::RouterLauncher(const DeviceContext& device, const RouterStage& router,
                               const std::optional<RouterStage>& gate)
    : device_(device),
      stage_(router),
      size_n_(router.router.experts + (gate ? 1 : 0)),
      size_k_(static_cast<int32_t>(router.gemm.k)) {
    const DeviceGuard current(device.index);
    copy_weights(gate, Element::kF32);
    if (bf16_holds_weights()) copy_weights(gate, Element::kBf16);
    device.load(route_kernel(router.router.experts), 4 * route_shared_words(router.router));
    for (size_t tile = 0; tile < kRouterTiles.size(); ++tile) {
        for (const Element input : {Element::kF32, Element::kF16, Element::kBf16}) {
            device.load(router_gemm_kernel(tile, weights_.element, input));
        }
    }
}

void RouterLauncher::copy_weights(const std::optional<RouterStage>& gate, Element element) {
    const int64_t row_bytes = int64_t{size_k_} * element_bytes(element);
    memory_ = device_.allocate(size_n_ * row_bytes);
    weights_ = {{memory_.get()}, size_k_, element};
    stage_.projection.weights->dequantize(0, 1, weights_, nullptr);
    if (gate)
        gate->projection.weights->dequantize(0, 1, {{memory_.get(), (size_n_ - 1) * row_bytes}, size_k_, element},
                                             nullptr);
    check(cudaStreamSynchronize(nullptr), "copying the router");
}

// GGUF files store routers in f32, but most were trained in bf16.
bool RouterLauncher::bf16_holds_weights() const {
    std::vector<uint32_t> bits(int64_t{size_n_} * size_k_);
    check(cudaMemcpy(bits.data(), memory_.get(), bits.size() * sizeof(uint32_t), cudaMemcpyDeviceToHost),
          "copying the router");
    return std::ranges::all_of(bits, [](uint32_t value) { return (value & 0xffff) == 0; });
}

std::string RouterLauncher::kernels() const {
    return fmt::format("split tf32 mma on {}, a warp a token", weights_.element == Element::kF32 ? "f32" : "bf16");
}

RouterLauncher::Parts RouterLauncher::lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
    const int32_t top_k = stage_.router.top_k;
    return {take_rows(allocator, tokens, size_k_, Element::kF32),
            take_rows(allocator, tokens, size_k_, Element::kBf16),
            take_rows(allocator, tokens * kRouterParts, size_n_, Element::kF32),
            {{allocator.take<int32_t>(tokens * top_k)}, top_k, Element::kI32},
            {{allocator.take<float>(tokens * top_k)}, top_k},
            size_n_ > stage_.router.experts ? View{{allocator.take<float>(tokens)}, 1} : View{}};
}

View RouterLauncher::run(const Queue& queue, int64_t tokens, const View& x, bool wants_bf16, const Parts& parts) const {
    View in = x;
    if (!is_readable(x, x.element)) {
        in = {parts.aligned.address, size_k_, x.element};
        queue.launch(convert_kernel(), row_grid(tokens, size_k_), Convert{x, in, size_k_});
    }
    const bool converts = wants_bf16 && x.element != Element::kBf16;
    // The wide tile reads less, but pays only where it has a block for most SMs.
    const int64_t wide_blocks =
        ceil_div(tokens, kRouterTiles[1].m) * ceil_div(size_n_, kRouterTiles[1].n) * kRouterParts;
    const size_t index = 4 * wide_blocks >= 3 * int64_t{device_.sm_count} ? 1 : 0;
    const RouterTile tile = kRouterTiles[index];
    const int n_blocks = ceil_div(size_n_, tile.n);
    queue.launch(router_gemm_kernel(index, weights_.element, x.element),
                 {dim3(static_cast<unsigned>(ceil_div(tokens, tile.m) * n_blocks), kRouterParts), kRouterThreads},
                 RouterGemm{weights_, in, converts ? parts.x_bf16 : View{}, parts.logits, static_cast<int32_t>(tokens),
                            size_n_, size_k_, n_blocks});
    launch_route(queue, {.router = stage_.router,
                         .tokens = static_cast<int32_t>(tokens),
                         .logits = parts.logits,
                         .selection_bias = stage_.selection_bias,
                         .expert_scale = stage_.expert_scale,
                         .ids = parts.ids,
                         .weights = parts.weights,
                         .in_parts = true,
                         .logit_bias = stage_.projection.bias,
                         .gate_weights = parts.gate_weights});
    return converts ? parts.x_bf16 : in;
}

}  // namespace moeblas::impl::cuda
