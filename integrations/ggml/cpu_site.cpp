#include "cpu_site.hpp"

#include <algorithm>
#include <cstring>

#include "host.hpp"

namespace moeblas::ggml {
namespace {

// OpenMP's workers are ggml's too, so the two never compete for cores.
void parallel_for(void* count, int32_t tasks, void (*task)(void*, int32_t), void* data) {
#pragma omp parallel for schedule(static, 1) num_threads(*static_cast <int32_t*>(count))
    for (int32_t index = 0; index < tasks; ++index) task(data, index);
}

}  // namespace

CpuSite::CpuSite()
    : thread_count_(cpu().info().threads),
      threads_(sized(moeblas_threads{0, thread_count_, &thread_count_, parallel_for})) {}

CpuSite::~CpuSite() {
    if (host_cpu_ != nullptr) host_cpu_->free(host_cpu_);
}

void CpuSite::compute(Graph part) {
    Device* device = host().find_device(DeviceKind::kCpu);
    if (host_cpu_ == nullptr && device != nullptr) host_cpu_ = device->start(device, nullptr);
    if (host_cpu_ == nullptr) throw std::runtime_error("the program has no CPU back end");
    reinterpret_cast<SetThreads>(device->registry->find_function(device->registry, kSetThreadsName))(host_cpu_,
                                                                                                     thread_count_);
    if (host_cpu_->compute(host_cpu_, &part) != Status::kSuccess)
        throw std::runtime_error("the program's CPU back end failed");
}

void CpuSite::clear_absent_rows(const Tensor& product) {
    const Tensor& ids = *product.source[2];
    for (int64_t token = 0; token < ids.extent[1]; ++token) {
        const auto* row = reinterpret_cast<const int32_t*>(static_cast<std::byte*>(ids.data) + token * ids.stride[1]);
        for (int64_t slot = 0; slot < ids.extent[0]; ++slot) {
            if (row[slot] >= 0) continue;
            std::memset(static_cast<std::byte*>(product.data) + token * product.stride[2] + slot * product.stride[1], 0,
                        product.extent[0] * sizeof(float));
        }
    }
}

void CpuSite::copy(const void* from, const Tensor& to) {
    const int64_t width = to.extent[0], rows = rows_in(to);
#pragma omp parallel for num_threads(thread_count_) if (rows >= thread_count_)
    for (int64_t row = 0; row < rows; ++row)
        std::copy_n(static_cast<const float*>(from) + row * width, width, static_cast<float*>(to.data) + row * width);
}

}  // namespace moeblas::ggml
