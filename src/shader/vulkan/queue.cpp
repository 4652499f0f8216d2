#include "shader/vulkan/queue.hpp"

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <utility>

#include "shader/vulkan/features.hpp"

namespace moeblas::impl::vulkan {
namespace {

constexpr int64_t kStagingBytes = 16 << 20;
constexpr VkMemoryPropertyFlags kHostMemory =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr std::chrono::milliseconds kIdleTime(400), kWarmingTime(300);

}  // namespace

Queue::Queue(Handles handles, int64_t submission_operations)
    : handles_(std::move(handles)),
      submission_operations_(submission_operations),
      staging_(make_buffer(kStagingBytes, {kHostMemory | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kHostMemory})),
      gathering_(make_commands()),
      submitted_(make_commands()) {
    vk_.GetPhysicalDeviceProperties(handles_.physical_device, &properties_);
    check(vk_.MapMemory(handles_.device, staging_.memory.get(), 0, VK_WHOLE_SIZE, 0, &mapped_), "mapping memory");
}

Queue::Buffer Queue::make_buffer(int64_t bytes, std::initializer_list<VkMemoryPropertyFlags> kinds) const {
    Buffer made;
    made.buffer = create(handles_.device, vk_.CreateBuffer, vk_.DestroyBuffer,
                         {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                          .size = static_cast<VkDeviceSize>(bytes),
                          .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                   VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT},
                         "creating a buffer");
    VkMemoryRequirements needs{};
    vk_.GetBufferMemoryRequirements(handles_.device, made.buffer.get(), &needs);
    VkPhysicalDeviceMemoryProperties memory{};
    vk_.GetPhysicalDeviceMemoryProperties(handles_.physical_device, &memory);
    const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                          .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    std::bitset<VK_MAX_MEMORY_HEAPS> tried;
    for (const VkMemoryPropertyFlags kind : kinds) {
        for (uint32_t type = 0; type < memory.memoryTypeCount && !made.memory; ++type) {
            const auto [properties, heap] = memory.memoryTypes[type];
            if ((needs.memoryTypeBits >> type & 1) == 0 || (properties & kind) != kind || tried[heap] ||
                needs.size > memory.memoryHeaps[heap].size)
                continue;
            tried[heap] = true;
            const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type};
            VkDeviceMemory taken = nullptr;
            result = vk_.AllocateMemory(handles_.device, &info, nullptr, &taken);
            if (result == VK_SUCCESS)
                made.memory = {taken, [this](VkDeviceMemory old) { vk_.FreeMemory(handles_.device, old, nullptr); }};
        }
    }
    check(result, "allocating a buffer");
    check(vk_.BindBufferMemory(handles_.device, made.buffer.get(), made.memory.get(), 0), "binding a buffer");
    return made;
}

Queue::Commands Queue::make_commands() const {
    Commands made{
        create(handles_.device, vk_.CreateCommandPool, vk_.DestroyCommandPool,
               {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = handles_.queue_family},
               "creating a command pool"),
        create(handles_.device, vk_.CreateFence, vk_.DestroyFence, {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO},
               "creating a fence")};
    const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, made.pool.get(),
                                           VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    check(vk_.AllocateCommandBuffers(handles_.device, &info, &made.buffer), "allocating a command buffer");
    return made;
}

void Queue::begin(const Commands& commands) const {
    check(vk_.ResetCommandPool(handles_.device, commands.pool.get(), 0), "resetting a command pool");
    const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    check(vk_.BeginCommandBuffer(commands.buffer, &info), "beginning a command buffer");
    barrier(commands.buffer);
}

// Between everything before, on the whole queue, and everything after, the host included.
void Queue::barrier(VkCommandBuffer commands) const {
    const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT,
                                 VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT | VK_ACCESS_HOST_READ_BIT};
    vk_.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                           VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &memory, 0, nullptr,
                           0, nullptr);
}

VkCommandBuffer Queue::pending() {
    if (!recording_) begin(gathering_);
    recording_ = true;
    return gathering_.buffer;
}

// The device has the new submission before the host waits for the last, so it does not idle.
void Queue::submit_pending() {
    if (!std::exchange(recording_, false)) return;
    recorded_ = 0;
    operations_ = 0;
    barrier(gathering_.buffer);
    check(vk_.EndCommandBuffer(gathering_.buffer), "recording commands");
    submit(gathering_);
    std::swap(gathering_, submitted_);
    finish(gathering_);
}

void Queue::flush() {
    submit_pending();
    finish(submitted_);
    if (unreported_) std::rethrow_exception(std::exchange(unreported_, nullptr));
}

void Queue::submit(Commands& commands) const {
    VkFence fence = commands.fence.get();
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands.buffer};
    check(vk_.ResetFences(handles_.device, 1, &fence), "resetting a fence");
    check(vk_.QueueSubmit(handles_.queue, 1, &info, fence), "submitting commands");
    commands.running = true;
}

void Queue::finish(Commands& commands) const {
    VkFence fence = commands.fence.get();
    if (std::exchange(commands.running, false))
        check(vk_.WaitForFences(handles_.device, 1, &fence, VK_TRUE, UINT64_MAX), "running commands");
}

void Queue::drain() noexcept {
    const std::scoped_lock lock(mutex_);
    try {
        finish(submitted_);
    } catch (...) {
        unreported_ = std::current_exception();
    }
}

// Even with nothing of ours to run, so that what the caller has submitted is waited for.
void Queue::wait() {
    const std::scoped_lock lock(mutex_);
    pending();
    flush();
}

VkBuffer Queue::allocate(int64_t bytes) {
    // An integrated GPU's own heap is often a small part of the memory that it shares with the host, and no quicker.
    constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    Buffer made = make_buffer(
        bytes, {kLocal, properties_.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ? kHostMemory : kLocal});
    VkBuffer buffer = made.buffer.get();
    const std::scoped_lock lock(mutex_);
    buffers_.emplace(buffer, std::move(made));
    return buffer;
}

void Queue::free(VkBuffer buffer) noexcept {
    std::unique_lock lock(mutex_);
    const auto freed = buffers_.extract(buffer);
    try {
        flush();
    } catch (...) {
        unreported_ = std::current_exception();
        lock.unlock();
        drain();
    }
}

void Queue::copy(VkBuffer from, int64_t from_offset, VkBuffer to, int64_t to_offset, int64_t bytes) {
    const VkBufferCopy region{static_cast<VkDeviceSize>(from_offset), static_cast<VkDeviceSize>(to_offset),
                              static_cast<VkDeviceSize>(bytes)};
    if (recording_) barrier(gathering_.buffer);
    vk_.CmdCopyBuffer(pending(), from, to, 1, &region);
    flush();
}

void Queue::write(Address to, const void* from, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    for (int64_t done = 0; done < bytes; done += kStagingBytes) {
        const int64_t count = std::min(kStagingBytes, bytes - done);
        std::memcpy(mapped_, static_cast<const std::byte*>(from) + done, count);
        copy(staging_.buffer.get(), 0, static_cast<VkBuffer>(to.base), to.offset + done, count);
    }
}

void Queue::read(Address from, void* to, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    for (int64_t done = 0; done < bytes; done += kStagingBytes) {
        const int64_t count = std::min(kStagingBytes, bytes - done);
        copy(static_cast<VkBuffer>(from.base), from.offset + done, staging_.buffer.get(), 0, count);
        std::memcpy(static_cast<std::byte*>(to) + done, mapped_, count);
    }
}

void Queue::measure_time(const std::function<void(Stream)>& work, std::span<double> seconds) {
    const uint32_t bits = queue_families(vk_, handles_.physical_device).at(handles_.queue_family).timestampValidBits;
    if (bits == 0) fail(MOEBLAS_UNSUPPORTED, "the device's queue has no timestamps");
    const Owned<VkQueryPool> stamps = create(
        handles_.device, vk_.CreateQueryPool, vk_.DestroyQueryPool,
        {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2},
        "creating timestamps");
    Commands commands = make_commands();
    begin(commands);
    vk_.CmdResetQueryPool(commands.buffer, stamps.get(), 0, 2);
    vk_.CmdWriteTimestamp(commands.buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps.get(), 0);
    work(commands.buffer);
    vk_.CmdWriteTimestamp(commands.buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps.get(), 1);
    check(vk_.EndCommandBuffer(commands.buffer), "recording commands");

    const std::scoped_lock lock(mutex_);
    flush();
    // A GPU that has idled runs at low clocks, and may take a while under load to raise them.
    const auto start = std::chrono::steady_clock::now();
    const bool idled = properties_.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU && start - last_timed_ > kIdleTime;
    do {
        submit(commands);
        finish(commands);
    } while (idled && std::chrono::steady_clock::now() - start < kWarmingTime);
    for (double& time : seconds) {
        submit(commands);
        finish(commands);
        std::array<uint64_t, 2> ticks{};
        check(vk_.GetQueryPoolResults(handles_.device, stamps.get(), 0, 2, sizeof(ticks), ticks.data(),
                                      sizeof(ticks[0]), VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
              "reading timestamps");
        time = static_cast<double>((ticks[1] - ticks[0]) & UINT64_MAX >> (64 - bits)) *
               properties_.limits.timestampPeriod * 1e-9;
    }
    last_timed_ = std::chrono::steady_clock::now();
}

}  // namespace moeblas::impl::vulkan
