#include "shader/vulkan/api.hpp"

#include "base/error.hpp"
#include "os/libraries.hpp"

namespace moeblas::impl::vulkan {

void check(VkResult result, const char* doing) {
    switch (result) {
        case VK_ERROR_OUT_OF_DEVICE_MEMORY:
            fail(MOEBLAS_OUT_OF_MEMORY, "{} failed: the device is out of memory", doing);
        case VK_ERROR_OUT_OF_HOST_MEMORY:
            fail(MOEBLAS_OUT_OF_MEMORY, "{} failed: the host is out of memory", doing);
        case VK_ERROR_TOO_MANY_OBJECTS:
            fail(MOEBLAS_OUT_OF_MEMORY, "{} failed: the device allows no more allocations", doing);
        case VK_ERROR_DEVICE_LOST:
            fail(MOEBLAS_DEVICE_ERROR, "{} failed: the device was lost, and must be closed and opened again", doing);
        default:
            if (result < 0) fail(MOEBLAS_DEVICE_ERROR, "{} failed with VkResult {}", doing, static_cast<int>(result));
    }
}

PFN_vkGetInstanceProcAddr system_loader() {
    static void* const library = load_library("libvulkan.so.1");
    return reinterpret_cast<PFN_vkGetInstanceProcAddr>(library_symbol(library, "vkGetInstanceProcAddr"));
}

Api::Api(PFN_vkGetInstanceProcAddr loader, VkInstance instance) : loader(loader), instance(instance) {
    const auto find = [&](const char* name) {
        const PFN_vkVoidFunction function = loader(instance, name);
        if (function == nullptr) fail(MOEBLAS_NO_DEVICE, "Vulkan 1.2 is needed, but the loader has no {}", name);
        return function;
    };
#define MOEBLAS_FIND(name) \
    name = reinterpret_cast<PFN_vk##name>(find("vk" #name));  // NOLINT(bugprone-macro-parentheses)
    MOEBLAS_VULKAN_FUNCTIONS(MOEBLAS_FIND)
#undef MOEBLAS_FIND
}

}  // namespace moeblas::impl::vulkan
