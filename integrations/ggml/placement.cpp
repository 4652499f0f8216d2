#include "placement.hpp"

#include <algorithm>
#include <string_view>

#include "host.hpp"
#include "storage.hpp"

namespace moeblas::ggml {
namespace {

// Borrowed weights are reordered on each use. Where that loses to ggml at one token, or has not been timed against it,
// it must be shared by some tokens a matrix.
int least_tokens_to_borrow(moeblas_type type) {
    static const bool timed =
        std::string_view(cpu().info().kernels).starts_with("avx") || std::string_view(cpu().info().kernels) == "amx";
    switch (type) {
        case MOEBLAS_Q4_0:
        case MOEBLAS_Q5_0:
        case MOEBLAS_Q8_0:
        case MOEBLAS_Q4_K:
        case MOEBLAS_MXFP4:
            return 0;
        case MOEBLAS_F32:
        case MOEBLAS_F16:
        case MOEBLAS_BF16:
        case MOEBLAS_F8_E4M3:
            return 1;
        case MOEBLAS_Q2_K:
            return timed ? 1 : 4;
        default:
            return timed ? 0 : 4;
    }
}

bool borrowing_pays(const Tensor& product) {
    const Tensor& stack = *product.source[0];
    const int64_t pairs = tokens_of(product) * (is_dense(product) ? 1 : product.extent[1]);
    const int least = least_tokens_to_borrow(stack.type);
    // One token uses each matrix once, however few the matrices are.
    return least == 0 || (tokens_of(product) > 1 && pairs >= least * stack.extent[2]);
}

// llama.cpp asks where to put a weight by showing it in an empty buffer.
bool is_loaded(const Tensor& tensor) { return host().fields(whole_of(tensor).buffer).bytes != 0; }

}  // namespace

bool takes_on_cpu(const Tensor& product) {
    const Tensor& stack = *product.source[0];
    if (is_in_own_buffer(stack)) {
        // ggml repacks dense weights, and that beats borrowing them.
        if (!is_loaded(stack)) return !is_dense(product) || host().mode != Mode::kBorrowed;
        return is_packed(stack) || borrowing_pays(product);
    }
    const int64_t tokens = tokens_of(product);
    return stays_in_host_buffers() && !is_dense(product) && host().is_host_memory(host().fields(stack.buffer).type) &&
           tokens >= kLeastSharedBatch && (!shares_with_gpu() || tokens < host().gpu_batch) && borrowing_pays(product);
}

bool claims(const Tensor& node) {
    if (is_idle(node) || may_be_in_block(node, takes_on_cpu)) return true;
    if (const Tensor* scales = scales_gathered_by(node)) return is_in_own_buffer(*scales);
    // The scheduler would copy such a tensor out for every batch. The runner lets the host read it in place.
    const bool reads_own =
        has_source(node, [](const Tensor& source) { return is_in_own_buffer(source) && is_loaded(source); });
    Device* fallback = reads_own ? host().find_device(DeviceKind::kCpu) : nullptr;
    return fallback != nullptr && fallback->supports_node(fallback, &node);
}

}  // namespace moeblas::ggml
