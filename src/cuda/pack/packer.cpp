#include "cuda/pack/packer.hpp"

#include <algorithm>
#include <cstring>

#include "os/parallel.hpp"

namespace moeblas::impl::cuda {

PackStrips describe_strips(const HostTensor& tensor, const WiringTable& wiring, const uint8_t* rows, int64_t strips,
                           uint8_t* to) {
    return {wiring,
            rows,
            tensor.codec.bytes(tensor.shape.columns),
            reinterpret_cast<uint32_t*>(to),
            static_cast<int32_t>(strips),
            static_cast<int32_t>(Geometry(tensor.layout).strip_bytes(tensor.shape.columns) / 4)};
}

void launch_pack(const DeviceContext& device, std::span<const PackStrips> matrices, cudaStream_t stream) {
    Packing packing{};
    std::ranges::copy(matrices, packing.matrices);
    const int32_t strips = std::ranges::max(matrices, {}, &PackStrips::strips).strips;
    const int32_t words = std::ranges::max(matrices, {}, &PackStrips::strip_words).strip_words;
    const dim3 blocks(strips, std::min(ceil_div(words, kPackThreads), 64), matrices.size());
    device.launch(pack_kernel(), {blocks, kPackThreads}, packing, stream);
}

WiringTable Packer::wiring_for(const HostTensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const DeviceGuard current(device_.index);
    if (const auto known = tables_.find(tensor.codec.split); known != tables_.end()) return known->second.wiring;
    Table table{};
    if (const std::optional<Wiring> wiring = find_wiring(tensor.layout, tensor.codec)) {
        const size_t bytes = wiring->wires.size() * sizeof(Wire);
        table = {device_.allocate(static_cast<int64_t>(bytes)), wiring->table};
        table.wiring.wires = reinterpret_cast<const Wire*>(table.wires.get());
        check(cudaMemcpy(table.wires.get(), wiring->wires.data(), bytes, cudaMemcpyHostToDevice), "uploading a wiring");
        check(cudaStreamSynchronize(nullptr), "uploading a wiring");
    }
    return (tables_[tensor.codec.split] = std::move(table)).wiring;
}

void Packer::reserve(int64_t bytes) {
    if (room_ >= bytes) return;
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, static_cast<size_t>(bytes)), "pinning memory to upload weights from");
    pinned_ = device_.own(pinned, cudaFreeHost);
    uploaded_ = device_.allocate(bytes);
    room_ = bytes;
}

bool Packer::pack(const HostTensor& tensor, uint8_t* to, const std::function<void(const std::byte*, int)>& visit) {
    const WiringTable wiring = wiring_for(tensor);
    if (wiring.wires == nullptr) return false;
    const std::scoped_lock lock(mutex_);
    const DeviceGuard current(device_.index);

    const int64_t row_bytes = tensor.codec.bytes(tensor.shape.columns), rows_bytes = kStripN * row_bytes;
    const int64_t strips = count_strips(tensor.shape);
    const int64_t strip_bytes = Geometry(tensor.layout).strip_bytes(tensor.shape.columns);
    reserve(std::max(kBatchBytes, rows_bytes));
    for (int64_t first = 0; first < strips; first += room_ / rows_bytes) {
        const int64_t count = std::min(room_ / rows_bytes, strips - first);
        for_each_index(count, threads_, [&](int64_t index, int thread) {
            std::byte* staged = static_cast<std::byte*>(pinned_.get()) + index * rows_bytes;
            const StripRows rows(tensor.shape, first + index);
            for (int64_t row = 0; row < rows.count; ++row, staged += row_bytes) {
                std::memcpy(staged, tensor.row(rows.expert, rows.first + row), row_bytes);
                visit(staged, thread);
            }
            std::memset(staged, 0, (kStripN - rows.count) * row_bytes);
        });
        // From pinned memory, this returns once the copy is done. The kernel then runs while the next batch is staged.
        check(cudaMemcpy(uploaded_.get(), pinned_.get(), count * rows_bytes, cudaMemcpyHostToDevice),
              "uploading weights");
        launch_pack(device_,
                    std::array{describe_strips(tensor, wiring, uploaded_.get(), count, to + first * strip_bytes)},
                    nullptr);
    }
    return true;
}

}  // namespace moeblas::impl::cuda
