#include "card_site.hpp"

#include <cstring>

#include "../host.hpp"
#include "../storage.hpp"

namespace moeblas::ggml::cuda {
namespace {

// For each expert. From about here on, a desktop's link has moved an expert before its cores have multiplied it.
constexpr int64_t kLeastUploadedRows = 8;
// For the workspaces, which may yet grow.
constexpr int64_t kLeftFree = int64_t{1} << 29;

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

// As llama.cpp alone does with a prompt.
bool CardSite::upload_and_compute(const Tensor& node) {
    if (!is(&node, {"MUL_MAT_ID", "ADD_ID"})) return false;
    const bool is_bias = is(&node, {"ADD_ID"});
    Tensor step = node;
    Tensor*& source = step.source[is_bias ? 1 : 0];
    const Tensor* operand = std::exchange(source, nullptr);
    if (rows_in(node) < kLeastUploadedRows * operand->extent[is_bias ? 1 : 2] || operand->viewed != nullptr ||
        reads_host_memory(step) || is_read_by(step)) {
        return false;
    }
    const size_t bytes = stock_bytes(card_, *operand);
    if (!uploaded_ || host().fields(uploaded_.get()).bytes < bytes) {
        uploaded_.reset();
        if (card_.free_bytes() >= static_cast<int64_t>(bytes) + kLeftFree) uploaded_ = allocate_stock(card_, bytes);
    }
    Tensor copy = *operand;
    copy.buffer = uploaded_.get();
    source = &copy;
    if (!uploaded_ || !card_.stock.supports_node(card_.decorated, &step)) return false;
    copy = copy_into(uploaded_, copy, plain_data(*operand));
    Tensor* only = &step;
    compute(graph_of_one(&only));
    return true;
}

// For a few tokens, the card waits while the CPU runs the step on copies of its other operands.
void CardSite::compute_remotely(const Tensor& node) {
    backend_->wait(backend_);
    if (upload_and_compute(node)) return;
    if (!on_cpu_) on_cpu_ = std::make_unique<OnCpu>();
    on_cpu_->site.set_threads(host_threads > 0 ? host_threads.load() : cpu().info().threads);
    std::deque<std::vector<std::byte>> memory;
    const auto on_host = [&](Tensor copy) {
        copy.data = memory.emplace_back(call<size_t>("ggml_nbytes", &copy)).data();
        copy.buffer = nullptr;
        copy.viewed = nullptr;
        return copy;
    };
    Tensor step = on_host(node);
    std::deque<Tensor> sources;
    for (Tensor*& source : step.source) {
        if (source == nullptr || is_in_own_buffer(*source)) continue;
        Tensor& copy = sources.emplace_back(on_host(*source));
        call<void>("ggml_backend_tensor_get", std::exchange(source, &copy), copy.data, size_t{0}, memory.back().size());
    }
    Tensor* only = &step;
    on_cpu_->runner.run(graph_of_one(&only));
    call<void>("ggml_backend_tensor_set", &node, step.data, size_t{0}, memory.front().size());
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
    compute(graph_of_one(&only));
}

}  // namespace moeblas::ggml::cuda
