#include "cuda/offload/link.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/offload/params.hpp"
#include "cuda/pack/weights.hpp"
#include "os/pages.hpp"

namespace moeblas::impl::cuda {
namespace {

// A lane copies one matrix as the file has it, and then packs it. Meanwhile the other lanes keep the link busy.
struct Lane {
    Owned<cudaStream_t> stream{nullptr, cudaStreamDestroy};
    Owned<cudaEvent_t> done{nullptr, cudaEventDestroy};
    Memory rows;
};

class CudaLink final : public Link {
public:
    CudaLink(const DeviceContext& device, Packer& packer) : device_(device), packer_(packer) {
        const DeviceGuard current(device.index);
        // Loading a kernel may wait for the card, which by then may be waiting for that very kernel.
        device.load(post_kernel());
        device.load(collect_kernel());
        device.load(pack_kernel());
        for (Lane& lane : lanes_) {
            cudaStream_t stream = nullptr;
            check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
            lane.stream.reset(stream);
            // Waiting for it sleeps, since the host's cores are busy multiplying.
            cudaEvent_t event = nullptr;
            check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
                  "creating an event");
            lane.done.reset(event);
        }
    }

    std::byte* allocate_shared(int64_t bytes) override {
        const DeviceGuard current(device_.index);
        void* memory = nullptr;
        check(cudaHostAlloc(&memory, static_cast<size_t>(bytes), cudaHostAllocMapped), "pinning memory for messages");
        pinned_.emplace_back(memory, cudaFreeHost);
        return static_cast<std::byte*>(std::memset(memory, 0, static_cast<size_t>(bytes)));
    }

    // Tensors may share a page, and a copy must lie within one pinned range, so ranges that touch are pinned as one.
    void pin(std::span<const HostTensor> tensors) noexcept override try {
        const DeviceGuard current(device_.index);
        std::vector<std::pair<const std::byte*, const std::byte*>> ranges;
        const int64_t page = Pages::page_bytes();
        const auto in_page = [&](const std::byte* at) { return reinterpret_cast<intptr_t>(at) % page; };
        for (const HostTensor& tensor : tensors) {
            const std::byte* last = tensor.row(tensor.shape.experts - 1, tensor.shape.rows - 1) +
                                    tensor.codec.bytes(tensor.shape.columns) - 1;
            ranges.emplace_back(tensor.data - in_page(tensor.data), last - in_page(last) + page);
        }
        std::ranges::sort(ranges);
        for (auto range = ranges.begin(); range != ranges.end();) {
            auto [start, end] = *range;
            for (; range != ranges.end() && range->first < end; ++range) end = std::max(end, range->second);
            void* memory = const_cast<std::byte*>(start);
            // A file's mapping can be pinned only for reading, which some drivers cannot do.
            const auto bytes = static_cast<size_t>(end - start);
            if (cudaHostRegister(memory, bytes, cudaHostRegisterReadOnly) == cudaSuccess ||
                cudaHostRegister(memory, bytes, cudaHostRegisterDefault) == cudaSuccess) {
                pinned_.emplace_back(memory, cudaHostUnregister);
            }
            cudaGetLastError();
        }
    } catch (const std::exception&) {
        return;  // the driver then stages each upload itself
    }

    bool prepare(const HostTensor& tensor) override {
        const int64_t bytes = round_up(tensor.shape.rows, kStripN) * tensor.codec.bytes(tensor.shape.columns);
        if (bytes > lane_bytes_) {
            for (Lane& lane : lanes_) lane.rows = device_.allocate(bytes);
            lane_bytes_ = bytes;
        }
        const WiringTable wiring = wirings_[tensor.codec.split] = packer_.wiring_for(tensor);
        return wiring.wires != nullptr;
    }

    std::unique_ptr<Weights> scattered(const HostTensor& tensor, Address first, const int64_t* places) override {
        return std::make_unique<PackedWeights>(device_, tensor, first, places);
    }

    // The last strip's rows past the matrix's edge hold anything, and their results are never stored.
    void upload(int index, const HostTensor& tensor, int64_t expert, Address to) override {
        const DeviceGuard current(device_.index);
        const Lane& lane = lanes_[index];
        const auto row_bytes = static_cast<size_t>(tensor.codec.bytes(tensor.shape.columns));
        const auto rows = static_cast<size_t>(tensor.shape.rows), stride = static_cast<size_t>(tensor.row_stride);
        const std::byte* from = tensor.row(expert, 0);
        check(stride == row_bytes
                  ? cudaMemcpyAsync(lane.rows.get(), from, rows * row_bytes, cudaMemcpyHostToDevice, lane.stream.get())
                  : cudaMemcpy2DAsync(lane.rows.get(), row_bytes, from, stride, row_bytes, rows, cudaMemcpyHostToDevice,
                                      lane.stream.get()),
              "uploading an expert");
        launch_pack(device_, tensor, wirings_.at(tensor.codec.split), lane.rows.get(),
                    ceil_div(tensor.shape.rows, kStripN), reinterpret_cast<uint8_t*>(to.pointer()), lane.stream.get());
    }

    void finish(int index) override {
        const DeviceGuard current(device_.index);
        const Lane& lane = lanes_[index];
        check(cudaEventRecord(lane.done.get(), lane.stream.get()), "uploading an expert");
        check(cudaEventSynchronize(lane.done.get()), "uploading an expert");
    }

    void post(const Exchange& exchange, Stream stream) const override { launch(post_kernel(), exchange, stream); }
    void collect(const Exchange& exchange, Stream stream) const override { launch(collect_kernel(), exchange, stream); }

private:
    void launch(Kernel<Exchange> kernel, const Exchange& exchange, Stream stream) const {
        const DeviceGuard current(device_.index);
        const int64_t blocks = ceil_div(int64_t{exchange.tokens} * exchange.hidden, 8 * kExchangeThreads);
        device_.launch(kernel, {dim3(std::min<int64_t>(blocks, kMostExchangeBlocks)), kExchangeThreads}, exchange,
                       static_cast<cudaStream_t>(stream));
    }

    const DeviceContext& device_;
    Packer& packer_;
    std::vector<Owned<void*>> pinned_;
    std::array<Lane, kLanes> lanes_;
    int64_t lane_bytes_ = 0;
    std::map<decltype(RowCodec::split), WiringTable> wirings_;
};

}  // namespace

std::unique_ptr<Link> make_link(const DeviceContext& device, Packer& packer) {
    return std::make_unique<CudaLink>(device, packer);
}

}  // namespace moeblas::impl::cuda
