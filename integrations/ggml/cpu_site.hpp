// Running on the CPU, with the steps between products on a CPU back end of the host's.
#pragma once

#include "placement.hpp"
#include "site.hpp"
#include "storage.hpp"

namespace moeblas::ggml {

class CpuSite final : public Site {
public:
    CpuSite();
    CpuSite(const CpuSite&) = delete;
    ~CpuSite() override;

    void set_threads(int count) { threads_.count = thread_count_ = std::max(count, 1); }

    const moeblas::Device& device() const override { return cpu(); }
    moeblas_stream stream() override { return &threads_; }
    Takes takes() const override { return takes_on_cpu; }
    bool owns(const Tensor& tensor) const override { return is_in_own_buffer(tensor); }
    const Stack* held(const Tensor& stack) const override { return held_stack(stack); }
    void make_plain(Tensor& copy) const override { copy.data = plain_data(copy); }
    void compute(Graph part) override;
    void clear_absent_rows(const Tensor& product) override;
    void copy(const void* from, const Tensor& to) override;

private:
    int32_t thread_count_;
    moeblas_threads threads_;
    Backend* host_cpu_ = nullptr;
};

}  // namespace moeblas::ggml
