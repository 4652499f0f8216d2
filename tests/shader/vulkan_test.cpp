// What a software driver never does and the validation layers cannot see: a lost device, a lack of memory, another
// maker's faults, and a missing barrier between kernels that reach memory by address. The library adopts a device
// through a loader that watches its calls, and changes or fails some.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "shader/decoding.hpp"
#include "shader/vulkan/driver.hpp"

namespace moeblas::test {
namespace {

namespace vk = impl::vulkan;

struct Watch {
    std::optional<vk::Api> driver;
    int allocations_left = INT32_MAX, live_allocations = 0;
    VkResult submission = VK_SUCCESS;
    bool after_barrier = false;
    int dispatches = 0, unordered_dispatches = 0;
    uint32_t groups = 0;  // since the last submission
    std::vector<uint32_t> submitted_groups;
    VkResult compilation = VK_SUCCESS;
    bool spoils_f16 = false;
    // With a type, the device claims to be of it, and has a last heap of host memory, which stands for `host_type`.
    std::optional<VkPhysicalDeviceType> type;
    uint32_t last_type = UINT32_MAX, host_type = 0;
} watch;

void device_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
    watch.driver->GetPhysicalDeviceProperties(device, properties);
    properties->deviceType = watch.type.value_or(properties->deviceType);
}

// No driver is known to keep subnormals under this name.
void more_device_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2* properties) {
    watch.driver->GetPhysicalDeviceProperties2(device, properties);
    for (auto* link = static_cast<VkBaseOutStructure*>(properties->pNext); link != nullptr; link = link->pNext) {
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES)
            reinterpret_cast<VkPhysicalDeviceVulkan12Properties*>(link)->driverID = VK_DRIVER_ID_ARM_PROPRIETARY;
    }
}

void memory_properties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties* memory) {
    constexpr VkFlags kHost = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    watch.driver->GetPhysicalDeviceMemoryProperties(device, memory);
    if (!watch.type) return;
    while ((memory->memoryTypes[watch.host_type].propertyFlags & kHost) != kHost) ++watch.host_type;
    watch.last_type = memory->memoryTypeCount++;
    memory->memoryTypes[watch.last_type] = {kHost, memory->memoryHeapCount};
    memory->memoryHeaps[memory->memoryHeapCount++] = {1 << 30};
}

void memory_requirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
    watch.driver->GetBufferMemoryRequirements(device, buffer, needs);
    if (watch.last_type != UINT32_MAX) needs->memoryTypeBits |= 1U << watch.last_type;
}

// A driver whose conversion from f16 is wrong for every value is wrong for the subnormals too.
VkResult create_module(VkDevice device, const VkShaderModuleCreateInfo* info, const VkAllocationCallbacks* callbacks,
                       VkShaderModule* module) {
    constexpr uint32_t kHeaderWords = 5, kOpExtInst = 12, kUnpackUnorm2x16 = 61, kUnpackHalf2x16 = 62;
    if (watch.compilation != VK_SUCCESS) return watch.compilation;
    std::vector<uint32_t> words(info->pCode, info->pCode + info->codeSize / 4);
    for (size_t at = kHeaderWords; watch.spoils_f16 && at < words.size(); at += words[at] >> 16) {
        if ((words[at] & 0xffff) == kOpExtInst && words[at + 4] == kUnpackHalf2x16) words[at + 4] = kUnpackUnorm2x16;
    }
    VkShaderModuleCreateInfo changed = *info;
    changed.pCode = words.data();
    return watch.driver->CreateShaderModule(device, &changed, callbacks, module);
}

VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks* callbacks,
                         VkDeviceMemory* memory) {
    VkMemoryAllocateInfo real = *info;
    if (info->memoryTypeIndex == watch.last_type) {
        real.memoryTypeIndex = watch.host_type;
    } else if (watch.allocations_left-- <= 0) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    ++watch.live_allocations;
    return watch.driver->AllocateMemory(device, &real, callbacks, memory);
}

void free_memory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* callbacks) {
    --watch.live_allocations;
    watch.driver->FreeMemory(device, memory, callbacks);
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submissions, VkFence fence) {
    watch.submitted_groups.push_back(std::exchange(watch.groups, 0));
    return watch.submission != VK_SUCCESS ? watch.submission
                                          : watch.driver->QueueSubmit(queue, count, submissions, fence);
}

void barrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after, VkDependencyFlags flags,
             uint32_t count, const VkMemoryBarrier* memory, uint32_t buffer_count, const VkBufferMemoryBarrier* buffers,
             uint32_t image_count, const VkImageMemoryBarrier* images) {
    constexpr VkFlags kKernels = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    watch.after_barrier |= (before & kKernels) != 0 && (after & kKernels) != 0 && count > 0 &&
                           (memory->srcAccessMask & (VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_MEMORY_WRITE_BIT)) != 0 &&
                           (memory->dstAccessMask & (VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_MEMORY_READ_BIT)) != 0;
    watch.driver->CmdPipelineBarrier(commands, before, after, flags, count, memory, buffer_count, buffers, image_count,
                                     images);
}

void dispatch(VkCommandBuffer commands, uint32_t base_x, uint32_t base_y, uint32_t base_z, uint32_t x, uint32_t y,
              uint32_t z) {
    watch.groups += x * y * z;
    ++watch.dispatches;
    if (!std::exchange(watch.after_barrier, false)) ++watch.unordered_dispatches;
    watch.driver->CmdDispatchBase(commands, base_x, base_y, base_z, x, y, z);
}

PFN_vkVoidFunction find_function(VkInstance instance, const char* name) {
    const std::string_view wanted = name;
    if (wanted == "vkAllocateMemory") return reinterpret_cast<PFN_vkVoidFunction>(allocate_memory);
    if (wanted == "vkFreeMemory") return reinterpret_cast<PFN_vkVoidFunction>(free_memory);
    if (wanted == "vkQueueSubmit") return reinterpret_cast<PFN_vkVoidFunction>(submit);
    if (wanted == "vkCmdPipelineBarrier") return reinterpret_cast<PFN_vkVoidFunction>(barrier);
    if (wanted == "vkCmdDispatchBase") return reinterpret_cast<PFN_vkVoidFunction>(dispatch);
    if (wanted == "vkCreateShaderModule") return reinterpret_cast<PFN_vkVoidFunction>(create_module);
    if (wanted == "vkGetPhysicalDeviceProperties") return reinterpret_cast<PFN_vkVoidFunction>(device_properties);
    if (wanted == "vkGetPhysicalDeviceProperties2") return reinterpret_cast<PFN_vkVoidFunction>(more_device_properties);
    if (wanted == "vkGetPhysicalDeviceMemoryProperties") return reinterpret_cast<PFN_vkVoidFunction>(memory_properties);
    if (wanted == "vkGetBufferMemoryRequirements") return reinterpret_cast<PFN_vkVoidFunction>(memory_requirements);
    return vk::system_loader()(instance, name);
}

class Vulkan : public testing::Test {
protected:
    void SetUp() override {
        const auto is_vulkan = [](const moeblas_device_info& info) { return std::strcmp(info.name, "vulkan:0") == 0; };
        if (std::ranges::none_of(devices(), is_vulkan)) GTEST_SKIP() << "there is no Vulkan device";
        setenv("MOEBLAS_CACHE_DIR", "", 1);
        const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                            .apiVersion = VK_API_VERSION_1_2};
        const VkInstanceCreateInfo instance_info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
        const auto create = reinterpret_cast<PFN_vkCreateInstance>(vk::system_loader()(nullptr, "vkCreateInstance"));
        VkInstance instance = nullptr;
        ASSERT_EQ(create(&instance_info, nullptr, &instance), VK_SUCCESS);
        watch = {vk::Api(vk::system_loader(), instance)};
        const vk::Api& api = *watch.driver;

        uint32_t count = 1;
        VkPhysicalDevice physical = nullptr;
        ASSERT_GE(api.EnumeratePhysicalDevices(instance, &count, &physical), VK_SUCCESS);
        const uint32_t family = vk::inspect(api, physical, "vulkan", {}).queue_family;
        const float priority = 1;
        const VkDeviceQueueCreateInfo queue_info{
            VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, 1, &priority};
        const vk::Features features(impl::shader::Arithmetic::kFloat);
        const VkDeviceCreateInfo device_info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features.core, 0, 1, &queue_info};
        ASSERT_EQ(api.CreateDevice(physical, &device_info, nullptr, &own_), VK_SUCCESS);
        VkQueue queue = nullptr;
        api.GetDeviceQueue(own_, family, 0, &queue);

        handles_ = {std::make_shared<vk::Api>(find_function, instance), physical, own_, queue, family};
        adopt();
    }

    void adopt() {
        const auto context = sized(moeblas_vulkan_context{0, handles_.api->instance, handles_.physical_device, own_,
                                                          handles_.queue, handles_.queue_family, MOEBLAS_VULKAN_PLAIN,
                                                          reinterpret_cast<void (*)()>(find_function)});
        moeblas_device* adopted = nullptr;
        check(moeblas_device_adopt_vulkan(&context, nullptr, &adopted));
        device_.emplace(adopted);
    }

    void TearDown() override {
        if (own_ == nullptr) return;
        device_.reset();
        EXPECT_EQ(watch.live_allocations, 0);
        watch.driver->DestroyDevice(own_, nullptr);
        watch.driver->DestroyInstance(watch.driver->instance, nullptr);
    }

    Weights twos() const { return {*device_, Tensor(MOEBLAS_Q4_0, 1, 1, 32).fill(2).get()}; }

    VkDevice own_ = nullptr;
    vk::Handles handles_;
    std::optional<Device> device_;
};

TEST_F(Vulkan, EveryDispatchFollowsABarrier) {
    const Weights weights = twos();
    const Buffer values(*device_, 32 * 4);
    for (int call = 0; call < 3; ++call) weights.expand(0, 1, values.view(MOEBLAS_F32));
    EXPECT_EQ(values.read<float>(), std::vector<float>(32, 2));
    EXPECT_EQ(watch.dispatches, 3);
    EXPECT_EQ(watch.unordered_dispatches, 0);
}

// A group of this product takes one strip of 32 channels, and is reckoned at 32 operations a weight.
TEST_F(Vulkan, NoSubmissionHoldsMoreThanItsShareOfWork) {
    constexpr int64_t kStrips = 50, kColumns = 1024, kAtOnce = 8, kCalls = 3;
    setenv("MOEBLAS_VULKAN_SUBMISSION_OPERATIONS", std::to_string(kAtOnce * 32 * kColumns * 32).c_str(), 1);
    adopt();
    unsetenv("MOEBLAS_VULKAN_SUBMISSION_OPERATIONS");
    const auto row_number = [](int64_t /*expert*/, int64_t row) { return static_cast<float>(row); };
    const Weights weights(*device_, Tensor(MOEBLAS_F32, 1, 32 * kStrips, kColumns).fill(row_number).get());
    const GemmPlan plan(*device_, {0, MOEBLAS_F32, MOEBLAS_PRECISION_F32, 32 * kStrips, kColumns});
    const Buffer x(*device_, std::vector<float>(kColumns, 1)), y(*device_, std::vector<float>(32 * kStrips));
    const Buffer workspace(*device_, plan.workspace(1));
    watch.submitted_groups.clear();
    for (int call = 0; call < kCalls; ++call)
        plan.run({.tokens = 1, .weights = weights.get(), .x = x.view(MOEBLAS_F32), .y = y.view(MOEBLAS_F32), .beta = 1},
                 workspace.get());
    const std::vector<float> sums = y.read<float>();
    for (int64_t row = 0; row < 32 * kStrips; ++row) ASSERT_EQ(sums[row], kCalls * kColumns * row);
    EXPECT_GE(watch.submitted_groups.size(), kCalls * kStrips / kAtOnce);
    EXPECT_LE(std::ranges::max(watch.submitted_groups), kAtOnce);
    EXPECT_EQ(watch.unordered_dispatches, 0);
}

TEST_F(Vulkan, OnlyAnIntegratedGpuGoesOnInHostMemory) {
    for (const VkPhysicalDeviceType type :
         {VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU}) {
        watch.type = type;
        watch.allocations_left = INT32_MAX;
        adopt();
        watch.allocations_left = 0;
        EXPECT_EQ(status_of([&] { expect_decodes_any_bits(*device_, MOEBLAS_Q8_0); }),
                  type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ? MOEBLAS_OK : MOEBLAS_OUT_OF_MEMORY);
    }
}

TEST_F(Vulkan, EveryTypeDecodesWhateverTheDriverDoesWithF16) {
    watch.spoils_f16 = true;
    for (const moeblas_type_info& info : weight_types()) expect_decodes_any_bits(*device_, info.type);
}

TEST_F(Vulkan, AProbeThatDoesNotCompileLowersTheTier) {
    vk::Offer offer = vk::inspect(*handles_.api, handles_.physical_device, "vulkan", {});
    offer.capabilities.arithmetic = impl::shader::Arithmetic::kMatrix;
    offer.capabilities.fragment = {32, 16, 16, 32};
    watch.compilation = VK_ERROR_INITIALIZATION_FAILED;
    EXPECT_EQ(vk::make_driver(handles_, offer)->capabilities().tier, "dot");
    offer.tier_is_forced = true;
    EXPECT_THROW(vk::make_driver(handles_, offer), impl::Error);
}

TEST(VulkanModels, TakeMatricesOnlyWhereTheyPay) {
    constexpr uint32_t kAmd = 0x1002, kIntel = 0x8086, kNvidia = 0x10de;
    constexpr auto kCard = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, kIntegrated = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    const std::vector<std::tuple<const char*, vk::GpuModel, bool>> gpus = {
        {"GeForce", {kNvidia, VK_DRIVER_ID_NVIDIA_PROPRIETARY, kCard}, true},
        {"Arc A770, Windows", {kIntel, VK_DRIVER_ID_INTEL_PROPRIETARY_WINDOWS, kCard, 8, true}, false},
        {"Arc A770, Mesa", {kIntel, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, kCard, 8, true}, false},
        {"Arc 140T, Mesa", {kIntel, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, kIntegrated, 8, true}, false},
        {"Arc 140T, Windows", {kIntel, VK_DRIVER_ID_INTEL_PROPRIETARY_WINDOWS, kIntegrated, 8, true}, true},
        {"Arc B580", {kIntel, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, kCard, 16, true}, true},
        {"RDNA 2, AMD's driver", {kAmd, VK_DRIVER_ID_AMD_PROPRIETARY, kCard}, false},
        {"GCN, AMDVLK", {kAmd, VK_DRIVER_ID_AMD_OPEN_SOURCE, kCard, 64}, false},
        {"RDNA 3, AMD's driver", {kAmd, VK_DRIVER_ID_AMD_PROPRIETARY, kCard, 32, true}, true},
        {"RADV, which reports what is there", {kAmd, VK_DRIVER_ID_MESA_RADV, kCard}, true},
        {"lavapipe", {VK_VENDOR_ID_MESA, VK_DRIVER_ID_MESA_LLVMPIPE, VK_PHYSICAL_DEVICE_TYPE_CPU, 8}, false}};
    for (const auto& [name, gpu, pays] : gpus) EXPECT_EQ(vk::matrices_pay(gpu), pays) << name;
}

TEST_F(Vulkan, ALackOfMemoryLeaksNothing) {
    const Tensor with_codebook(MOEBLAS_IQ4_NL, 1, 1, 32);
    for (const int allowed : {0, 1}) {
        watch.allocations_left = allowed;
        EXPECT_EQ(status_of([&] { Weights(*device_, with_codebook.get()); }), MOEBLAS_OUT_OF_MEMORY);
    }
    watch.allocations_left = INT32_MAX;
    EXPECT_EQ(Buffer(*device_, std::vector<int32_t>{42}).read<int32_t>().at(0), 42);
}

TEST_F(Vulkan, ALostDeviceIsAnErrorAndCanBeClosed) {
    const Weights weights = twos();
    const Buffer values(*device_, 32 * 4);
    weights.expand(0, 1, values.view(MOEBLAS_F32));
    watch.submission = VK_ERROR_DEVICE_LOST;
    EXPECT_EQ(status_of([&] { device_->wait(); }), MOEBLAS_DEVICE_ERROR);
    EXPECT_TRUE(std::strstr(moeblas_last_error(), "the device was lost"));
    EXPECT_EQ(status_of([&] { values.read<float>(); }), MOEBLAS_DEVICE_ERROR);
    EXPECT_EQ(status_of([&] { twos(); }), MOEBLAS_DEVICE_ERROR);
}

TEST_F(Vulkan, CallsThatAFreeCouldNotRunAreReported) {
    const Weights weights = twos();
    const Buffer values(*device_, 32 * 4);
    std::optional<Buffer> other(std::in_place, *device_, 4);
    weights.expand(0, 1, values.view(MOEBLAS_F32));
    watch.submission = VK_ERROR_OUT_OF_HOST_MEMORY;
    other.reset();
    watch.submission = VK_SUCCESS;
    EXPECT_EQ(status_of([&] { values.read<float>(); }), MOEBLAS_OUT_OF_MEMORY);
    EXPECT_EQ(status_of([&] { device_->wait(); }), MOEBLAS_OK);
}

}  // namespace
}  // namespace moeblas::test
