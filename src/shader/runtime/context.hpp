// What the weights and plans of one device share: its driver, and each kernel and table that has been needed so far.
#pragma once

#include <map>
#include <mutex>

#include "shader/runtime/driver.hpp"

namespace moeblas::impl::shader {

struct FreeMemory {
    Driver* driver;
    void operator()(void* base) const noexcept { driver->free(base); }
};
using Memory = std::unique_ptr<void, FreeMemory>;

// How many of a kernel's arguments are pointers: as many as its first fields will take.
template <class KernelParams, class... Pointers>
constexpr uint32_t count_pointers() {
    if constexpr (requires { KernelParams{Pointers{}..., Ptr{}}; })
        return count_pointers<KernelParams, Pointers..., Ptr>();
    return sizeof...(Pointers);
}
template <class KernelParams>
inline constexpr uint32_t kPointersOf = count_pointers<KernelParams>();

// `group_operations` is as in Kernel::launch. Only products need to give it.
template <class KernelParams>
void launch(const Kernel& kernel, const KernelParams& given, int64_t groups, Stream stream,
            int64_t group_operations = 0) {
    constexpr int64_t kThreadOperations = 4096;  // as long as it takes to move some 64 bytes
    constexpr size_t kPointerBytes = kPointersOf<KernelParams> * sizeof(Ptr);
    static_assert(kPointerBytes > 0 && kPointerBytes <= sizeof(Params::pointers) &&
                  sizeof(given) - kPointerBytes <= sizeof(Params::words) &&
                  sizeof(given) - kPointerBytes + 8 * kPointersOf<KernelParams> <= Params::kMostBytes);
    if (groups > INT32_MAX)
        fail(MOEBLAS_UNSUPPORTED, "the call needs {} groups of threads, and 2^31 is the limit", groups);
    const auto* bytes = reinterpret_cast<const std::byte*>(&given);
    Params params;
    std::memcpy(static_cast<void*>(params.pointers.data()), bytes, kPointerBytes);
    std::memcpy(params.words.data(), bytes + kPointerBytes, sizeof(given) - kPointerBytes);
    kernel.launch(params, groups, std::max(group_operations, kThreadOperations * kernel.threads()), stream);
}

// Kernels take strides in 32 bits.
inline uint32_t checked_stride(int64_t stride) {
    if (stride > UINT32_MAX) fail(MOEBLAS_UNSUPPORTED, "a stride must be below 2^32 on this device, but is {}", stride);
    return static_cast<uint32_t>(stride);
}
inline uint32_t stride_of(const View& view) { return checked_stride(view.stride); }

// For kernels that number their items in 32 bits, with some to spare for the grid's last row.
inline int64_t groups_for(int64_t items, int64_t each) {
    if (items > INT32_MAX)
        fail(MOEBLAS_UNSUPPORTED, "the batch is too large for this device: pass fewer tokens at a time");
    return ceil_div(items, each);
}

// Constants for a group of this size. The counts are those of kernels/interface.inc.
Constants group_constants(uint32_t threads, uint32_t quads, uint32_t pairs, uint32_t words);
// `wanted`, or the smaller power of two that the device allows. No kernel can do with less than 64.
uint32_t group_size(const Capabilities& device, uint32_t wanted);
uint32_t shared_bytes(const Constants& constants);
void set_layout(Constants& constants, const Layout& layout);
void set_fragment(Constants& constants, const Fragment& fragment);

class Context {
public:
    Context(std::unique_ptr<Driver> driver, int threads);

    Driver& driver() const { return *driver_; }
    const Capabilities& capabilities() const { return driver_->capabilities(); }
    int threads() const { return threads_; }
    int64_t largest_piece() const { return largest_piece_; }  // of a tensor, in bytes
    Memory allocate(int64_t bytes) const { return {driver_->allocate(bytes), {driver_.get()}}; }

    // These compile or upload on first use, so they belong to set-up. What they return lives as long as the context.
    // A kernel may turn out to allow fewer threads than the device does. Then `fit` is asked again, with that limit.
    const Kernel& fitted_kernel(const std::function<Program(const Capabilities&)>& fit);
    const Kernel& kernel(Program program);  // of a program that works as well with fewer threads
    Address table(const Layout& layout);
    void side_by_side(size_t count, const std::function<void(size_t)>& compile) const;

private:
    struct Entry {
        std::mutex mutex;
        std::unique_ptr<Kernel> kernel;
    };

    const Kernel& compiled(Program program);

    std::unique_ptr<Driver> driver_;
    int threads_;
    int64_t largest_piece_;
    std::mutex mutex_;
    std::map<uint64_t, Entry> kernels_;
    std::map<size_t, Memory> tables_;
};

}  // namespace moeblas::impl::shader
