// A device's memory, and the work that the library submits itself: copies, timings, and calls on the default stream.
#pragma once

#include <chrono>
#include <exception>
#include <map>
#include <mutex>
#include <span>

#include "backend/device.hpp"
#include "shader/vulkan/api.hpp"

namespace moeblas::impl::vulkan {

// Ours or the caller's. `keep` holds whatever must be destroyed after everything else.
struct Handles {
    std::shared_ptr<const Api> api;
    VkPhysicalDevice physical_device;
    VkDevice device;
    VkQueue queue;
    uint32_t queue_family;
    std::shared_ptr<void> keep;
};

class Queue {
public:
    Queue(Handles handles, int64_t submission_operations);

    const Handles& handles() const { return handles_; }
    int64_t submission_operations() const { return submission_operations_; }

    VkBuffer allocate(int64_t bytes);
    void free(VkBuffer buffer) noexcept;
    void write(Address to, const void* from, int64_t bytes);
    void read(Address from, void* to, int64_t bytes);
    void measure_time(const std::function<void(Stream)>& work, std::span<double> seconds);

    // Calls on the default stream gather in a command buffer, which runs when something waits for it, or when it holds
    // as much work as one submission may. Later calls then gather in the other one.
    template <class Body>
    void record(int64_t operations, const Body& body) {
        const std::scoped_lock lock(mutex_);
        if (recorded_ >= kMostRecorded || operations_ + operations > submission_operations_) submit_pending();
        body(pending());
        ++recorded_;
        operations_ += operations;
    }
    void wait();
    // Waits for what has been submitted, and submits nothing.
    void drain() noexcept;

private:
    static constexpr int kMostRecorded = 4096;

    struct Buffer {
        Owned<VkDeviceMemory> memory;
        Owned<VkBuffer> buffer;
    };
    struct Commands {
        Owned<VkCommandPool> pool;
        Owned<VkFence> fence;
        VkCommandBuffer buffer = nullptr;
        bool running = false;
    };

    // In the first heap that has room, and memory of one of these kinds, which are the best first.
    Buffer make_buffer(int64_t bytes, std::initializer_list<VkMemoryPropertyFlags> kinds) const;
    Commands make_commands() const;
    void begin(const Commands& commands) const;
    void barrier(VkCommandBuffer commands) const;

    // These need the lock.
    VkCommandBuffer pending();
    void submit_pending();
    void flush();
    void submit(Commands& commands) const;
    void finish(Commands& commands) const;
    void copy(VkBuffer from, int64_t from_offset, VkBuffer to, int64_t to_offset, int64_t bytes);

    Handles handles_;
    const Api& vk_ = *handles_.api;
    int64_t submission_operations_;
    VkPhysicalDeviceProperties properties_{};
    std::mutex mutex_;
    std::map<VkBuffer, Buffer> buffers_;
    Buffer staging_;
    void* mapped_ = nullptr;
    Commands gathering_, submitted_;
    bool recording_ = false;
    int recorded_ = 0;
    int64_t operations_ = 0;
    std::exception_ptr unreported_;  // of calls that a free ran, since that cannot fail
    std::chrono::steady_clock::time_point last_timed_;
};

}  // namespace moeblas::impl::vulkan
