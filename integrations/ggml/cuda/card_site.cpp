#include "card_site.hpp"

#include <cstring>

#include "../host.hpp"

namespace moeblas::ggml::cuda {
namespace {

// The name must be one that this ggml has.
int32_t operation_named(std::string_view name) {
    int32_t operation = 0;
    while (call<const char*>("ggml_op_name", operation) != name) ++operation;
    return operation;
}

}  // namespace

// ggml has no call for it. But it makes the stream on first use, so that is the one word of the context that the first
// wait changes, from null. The streams of all cards lie within the first kilobyte.
moeblas_stream find_stream(Backend* backend) {
    std::array<void*, 128> before{}, after{};
    std::memcpy(before.data(), backend->context, sizeof(before));
    backend->wait(backend);
    std::memcpy(after.data(), backend->context, sizeof(after));
    void* found = nullptr;
    for (size_t word = 0; word < before.size(); ++word) {
        if (before[word] == after[word]) continue;
        if (before[word] != nullptr || found != nullptr) return nullptr;
        found = after[word];
    }
    return found;
}

// ggml captures a graph of its own when it sees the same nodes twice, and captures cannot nest. A first node that does
// nothing, and never looks the same, keeps it launching directly.
void CardSite::compute(Graph part) {
    marker_.parameters[0] = marker_.parameters[0] % INT32_MAX + 1;
    nodes_.assign(1, &marker_);
    nodes_.insert(nodes_.end(), part.nodes, part.nodes + part.node_count);
    part.nodes = nodes_.data();
    ++part.node_count;
    if (stock_compute_(backend_, &part) != Status::kSuccess)
        throw std::runtime_error("the program's CUDA back end failed");
}

// The ids are on the card, so every row is cleared.
void CardSite::clear_absent_rows(const Tensor& product) {
    static const int32_t kFill = operation_named("FILL");
    compute_step(kFill, product, product);
}

void CardSite::copy(const void* from, const Tensor& to) {
    static const int32_t kDuplicate = operation_named("DUP");
    Tensor source = to;
    source.data = const_cast<void*>(from);
    compute_step(kDuplicate, to, source);
}

void CardSite::compute_step(int32_t operation, Tensor output, Tensor source) {
    output.op = operation;
    output.parameters = {};
    output.source = {&source};
    Tensor* only = &output;
    // ggml looks nodes up in the table, and so it needs a slot.
    uint32_t unused = 0;
    compute({.node_count = 1, .nodes = &only, .slots = 1, .slot_is_used = &unused});
}

}  // namespace moeblas::ggml::cuda
