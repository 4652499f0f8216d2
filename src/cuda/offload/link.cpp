#include "cuda/offload/link.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "cuda/offload/params.hpp"
#include "cuda/pack/weights.hpp"
#include "os/pages.hpp"

namespace moeblas::impl::cuda {
namespace {

Owned<cudaStream_t> make_stream(const DeviceContext& device) {
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "creating a stream");
    return device.own(stream, cudaStreamDestroy);
}

Owned<cudaEvent_t> make_event(const DeviceContext& device, unsigned flags) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags | cudaEventDisableTiming), "creating an event");
    return device.own(event, cudaEventDestroy);
}

// One stream copies all lanes' matrices as the file has them, so they arrive in order. A lane then packs its own in one
// launch, since each launch may have to wait until one of the caller's kernels has left the SMs.
struct Lane {
    Owned<cudaStream_t> stream;
    Owned<cudaEvent_t> copied;
    Owned<cudaEvent_t> done;  // waiting for it sleeps, since the host's cores are busy multiplying
    Memory rows;
};

// The link rests for 3 microseconds between two copies, unless they come as a batch. CUDA 13 has settled how.
class Copies {
public:
    void add(void* to, const void* from, size_t bytes) {
        to_.push_back(to);
        from_.push_back(from);
        bytes_.push_back(bytes);
    }

    void start(cudaStream_t stream) const {
        if (to_.empty()) return;
#if CUDART_VERSION >= 13000
        cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                        .flags = cudaMemcpyFlagPreferOverlapWithCompute};
        size_t first = 0;
        check(cudaMemcpyBatchAsync(to_.data(), from_.data(), bytes_.data(), to_.size(), &attributes, &first, 1, stream),
              "uploading an expert");
#else
        for (size_t at = 0; at < to_.size(); ++at)
            check(cudaMemcpyAsync(to_[at], from_[at], bytes_[at], cudaMemcpyHostToDevice, stream),
                  "uploading an expert");
#endif
    }

private:
    std::vector<void*> to_;
    std::vector<const void*> from_;
    std::vector<size_t> bytes_;
};

class CudaLink final : public Link {
public:
    CudaLink(const DeviceContext& device, Packer& packer) : device_(device), packer_(packer) {
        const DeviceGuard current(device.index);
        // Loading a kernel may wait for the card, which by then may be waiting for that very kernel.
        device.load(post_kernel());
        device.load(collect_kernel());
        device.load(pack_kernel());
        copy_stream_ = make_stream(device);
        for (Lane& lane : lanes_)
            lane = {make_stream(device), make_event(device, 0), make_event(device, cudaEventBlockingSync)};
    }

    std::byte* allocate_shared(int64_t bytes) override {
        const DeviceGuard current(device_.index);
        void* memory = nullptr;
        check(cudaHostAlloc(&memory, static_cast<size_t>(bytes), cudaHostAllocMapped), "pinning memory for messages");
        pinned_.push_back(device_.own(memory, cudaFreeHost));
        return static_cast<std::byte*>(std::memset(memory, 0, static_cast<size_t>(bytes)));
    }

    // Only pages that hold nothing else: the driver refuses anyone's copy that runs over the edge of a pinned range.
    void pin(std::span<const HostTensor> tensors) noexcept override try {
        const DeviceGuard current(device_.index);
        std::vector<std::pair<const std::byte*, const std::byte*>> ranges;
        for (const HostTensor& tensor : tensors) {
            if (tensor.row_stride != tensor.codec.bytes(tensor.shape.columns)) continue;
            ranges.emplace_back(tensor.data, tensor.row(tensor.shape.experts - 1, tensor.shape.rows));
        }
        std::ranges::sort(ranges);
        const auto in_page = [](const std::byte* at) { return reinterpret_cast<intptr_t>(at) % Pages::page_bytes(); };
        for (auto range = ranges.begin(); range != ranges.end();) {
            auto [start, end] = *range;
            for (; range != ranges.end() && range->first <= end; ++range) end = std::max(end, range->second);
            const int64_t lead = (Pages::page_bytes() - in_page(start)) % Pages::page_bytes();
            const int64_t bytes = end - start - lead - in_page(end);
            if (bytes <= 0) continue;
            auto* memory = const_cast<std::byte*>(start) + lead;
            // A file's mapping can be pinned only for reading, which some drivers cannot do.
            if (cudaHostRegister(memory, bytes, cudaHostRegisterReadOnly) == cudaSuccess ||
                cudaHostRegister(memory, bytes, cudaHostRegisterDefault) == cudaSuccess) {
                pinned_.push_back(device_.own<void*>(memory, cudaHostUnregister));
                edges_.insert({memory, memory + bytes});
            }
            cudaGetLastError();
        }
    } catch (const std::exception&) {
        return;  // the driver then stages each upload itself
    }

    bool prepare(const HostTensor& tensor) override {
        constexpr int64_t kMostMatrices = 3;  // of an expert
        const int64_t row_bytes = tensor.codec.bytes(tensor.shape.columns);
        const int64_t matrix_bytes = tensor.shape.rows * row_bytes;
        const int64_t before = matrices_bytes_ + slack_bytes_;
        matrices_bytes_ = std::max(matrices_bytes_, std::clamp<int64_t>(kLaneBytes, kMostMatrices * matrix_bytes,
                                                                        kLaneTransfers * matrix_bytes));
        slack_bytes_ = std::max(slack_bytes_, kStripN * row_bytes);
        if (matrices_bytes_ + slack_bytes_ > before) {
            for (Lane& lane : lanes_) lane.rows = device_.allocate(matrices_bytes_ + slack_bytes_);
        }
        const WiringTable wiring = wirings_[tensor.codec.split] = packer_.wiring_for(tensor);
        return wiring.wires != nullptr;
    }

    std::unique_ptr<Weights> scattered(const HostTensor& tensor, Address first, const int64_t* places) override {
        return std::make_unique<PackedWeights>(device_, tensor, first, places);
    }

    // The last strip's rows past a matrix's edge hold anything, and their results are never stored.
    void upload(int index, std::span<const Transfer> transfers) override {
        static_assert(kLaneTransfers <= Packing::kMostMatrices);
        const DeviceGuard current(device_.index);
        const Lane& lane = lanes_[index];
        std::vector<PackStrips> matrices;
        uint8_t* rows = lane.rows.get();
        Copies copies;
        for (const auto& [tensor, expert, to] : transfers) {
            add_copies(*tensor, expert, rows, copies);
            matrices.push_back(describe_strips(*tensor, wirings_.at(tensor->codec.split), rows,
                                               ceil_div(tensor->shape.rows, kStripN),
                                               reinterpret_cast<uint8_t*>(to.pointer())));
            rows += tensor->shape.rows * tensor->codec.bytes(tensor->shape.columns);
        }
        copies.start(copy_stream_.get());
        check(cudaEventRecord(lane.copied.get(), copy_stream_.get()), "uploading an expert");
        check(cudaStreamWaitEvent(lane.stream.get(), lane.copied.get()), "uploading an expert");
        launch_pack(device_, matrices, lane.stream.get());
    }

    void finish(int index, bool urgent) override {
        const DeviceGuard current(device_.index);
        const Lane& lane = lanes_[index];
        if (urgent) return check(cudaStreamSynchronize(lane.stream.get()), "uploading an expert");
        check(cudaEventRecord(lane.done.get(), lane.stream.get()), "uploading an expert");
        check(cudaEventSynchronize(lane.done.get()), "uploading an expert");
    }

    void post(const Exchange& exchange, Stream stream) const override { launch(post_kernel(), exchange, stream); }
    void collect(const Exchange& exchange, Stream stream) const override { launch(collect_kernel(), exchange, stream); }

    bool is_capturing(Stream stream) const override {
        const DeviceGuard current(device_.index);
        auto capture = cudaStreamCaptureStatusNone;
        check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture), "asking about a stream");
        return capture != cudaStreamCaptureStatusNone;
    }

private:
    void add_copies(const HostTensor& tensor, int64_t expert, uint8_t* to, Copies& copies) const {
        const auto row_bytes = static_cast<size_t>(tensor.codec.bytes(tensor.shape.columns));
        const auto rows = static_cast<size_t>(tensor.shape.rows), stride = static_cast<size_t>(tensor.row_stride);
        const std::byte* from = tensor.row(expert, 0);
        if (stride != row_bytes) {
            return check(cudaMemcpy2DAsync(to, row_bytes, from, stride, row_bytes, rows, cudaMemcpyHostToDevice,
                                           copy_stream_.get()),
                         "uploading an expert");
        }
        for (size_t done = 0; done < rows * row_bytes;) {
            const auto edge = edges_.upper_bound(from + done);
            const size_t end = std::min<size_t>(rows * row_bytes, edge != edges_.end() ? *edge - from : SIZE_MAX);
            copies.add(to + done, from + done, end - done);
            done = end;
        }
    }

    void launch(Kernel<Exchange> kernel, const Exchange& exchange, Stream stream) const {
        const DeviceGuard current(device_.index);
        const int64_t blocks = ceil_div(int64_t{exchange.tokens} * exchange.hidden, 8 * kExchangeThreads);
        device_.launch(kernel, {dim3(std::min<int64_t>(blocks, kMostExchangeBlocks)), kExchangeThreads}, exchange,
                       static_cast<cudaStream_t>(stream));
    }

    const DeviceContext& device_;
    Packer& packer_;
    std::vector<Owned<void*>> pinned_;
    std::set<const std::byte*> edges_;  // of the tensors' pinned ranges
    Owned<cudaStream_t> copy_stream_;
    std::array<Lane, kLanes> lanes_;
    int64_t matrices_bytes_ = 0, slack_bytes_ = 0;  // of each lane; the second is for a last strip to run over
    std::map<decltype(RowCodec::split), WiringTable> wirings_;
};

}  // namespace

std::unique_ptr<Link> make_link(const DeviceContext& device, Packer& packer) {
    return std::make_unique<CudaLink>(device, packer);
}

}  // namespace moeblas::impl::cuda
