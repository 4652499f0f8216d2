// Vulkan's functions, which are found at run time and kept with their instance, so that several can coexist.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <functional>
#include <memory>
#include <type_traits>

namespace moeblas::impl::vulkan {

// Throws what a result stands for: "`doing` failed: ...".
void check(VkResult result, const char* doing);

// The system's loader, or null.
PFN_vkGetInstanceProcAddr system_loader();

// clang-format off
#define MOEBLAS_VULKAN_FUNCTIONS(X) \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) X(CmdBindPipeline) \
    X(CmdCopyBuffer) X(CmdDispatchBase) X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdResetQueryPool) \
    X(CmdWriteTimestamp) X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) \
    X(CreateFence) X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateShaderModule) \
    X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDevice) X(DestroyFence) X(DestroyInstance) X(DestroyPipeline) \
    X(DestroyPipelineCache) X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroyShaderModule) X(EndCommandBuffer) \
    X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FreeMemory) X(GetBufferDeviceAddress) \
    X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPipelineCacheData) X(GetQueryPoolResults) X(MapMemory) \
    X(QueueSubmit) X(ResetCommandPool) X(ResetFences) X(WaitForFences)
// clang-format on

struct Api {
    Api(PFN_vkGetInstanceProcAddr loader, VkInstance instance);

    PFN_vkGetInstanceProcAddr loader;
    VkInstance instance;
#define MOEBLAS_DECLARE(name) PFN_vk##name name;
    MOEBLAS_VULKAN_FUNCTIONS(MOEBLAS_DECLARE)
#undef MOEBLAS_DECLARE
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// For the many pairs of functions that make and destroy a device's objects alike.
template <class Info, class Handle>
Owned<Handle> create(VkDevice device, VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                     void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                     const std::type_identity_t<Info>& info, const char* doing) {
    Handle handle = nullptr;
    check(make(device, &info, nullptr, &handle), doing);
    return {handle, [=](Handle old) { destroy(device, old, nullptr); }};
}

}  // namespace moeblas::impl::vulkan
