// What a physical device offers, and what each tier needs of it.
#pragma once

#include <optional>

#include "shader/runtime/driver.hpp"
#include "shader/vulkan/api.hpp"

namespace moeblas::impl::vulkan {

// VK_KHR_cooperative_matrix is newer than some systems' headers, so its few declarations are repeated here.
inline constexpr const char* kMatrixExtension = "VK_KHR_cooperative_matrix";
struct MatrixFeatures {
    VkStructureType type = static_cast<VkStructureType>(1000506000);
    void* next = nullptr;
    VkBool32 matrices = VK_FALSE, robust_access = VK_FALSE;
};

// A chain of the feature structs that the tiers draw on.
struct Features {
    Features(bool has_1_3, bool has_matrices);
    Features(const Features&) = delete;
    // Those that kernels for `arithmetic` need, and no others.
    explicit Features(shader::Arithmetic arithmetic);

    VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
    VkPhysicalDeviceVulkan11Features of_1_1{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
    VkPhysicalDeviceVulkan12Features of_1_2{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceVulkan13Features of_1_3{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    MatrixFeatures matrix;
};

struct Offer {
    // Its fragment has only sizes so far: the driver probes for the rest.
    shader::Capabilities capabilities;
    uint32_t queue_family;
    int64_t submission_operations;  // the most work to submit at once
    bool tier_is_forced;
};

// What tells one family of GPUs, with its driver, from another.
struct GpuModel {
    uint32_t vendor;
    VkDriverId driver;
    VkPhysicalDeviceType type;
    uint32_t narrowest_subgroup = 32;
    bool has_mixed_sign_dots = false;
};

// Whether the cooperative matrices that a driver reports are there, and quicker than dot products.
bool matrices_pay(const GpuModel& gpu);
// TileSchedule that such a GPU finishes long before a watchdog resets it, which may happen after half a second.
int64_t submission_operations(const GpuModel& gpu, shader::Arithmetic arithmetic);

// `most` is the best arithmetic whose features may be used. Throws if no tier can run.
Offer inspect(const Api& api, VkPhysicalDevice device, std::string name, const KernelChoice& wanted,
              shader::Arithmetic most = shader::Arithmetic::kMatrix, std::optional<uint32_t> given_family = {});

std::vector<VkQueueFamilyProperties> queue_families(const Api& api, VkPhysicalDevice device);

}  // namespace moeblas::impl::vulkan
