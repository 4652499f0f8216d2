// The Vulkan back end's entry points: listing devices, opening one, and adopting the caller's.
#include <algorithm>

#include "backend/registry.hpp"
#include "shader/vulkan/driver.hpp"
#include "shader/vulkan/features.hpp"

namespace moeblas::impl::vulkan {
namespace {

using shader::Arithmetic;

std::shared_ptr<const Api> create_instance() {
    const PFN_vkGetInstanceProcAddr loader = system_loader();
    if (loader == nullptr) fail(MOEBLAS_NO_DEVICE, "no Vulkan device: libvulkan.so.1 is not installed");
    const VkApplicationInfo application{
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "moeblas", .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkInstance instance = nullptr;
    const VkResult result =
        reinterpret_cast<PFN_vkCreateInstance>(loader(nullptr, "vkCreateInstance"))(&info, nullptr, &instance);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail(MOEBLAS_NO_DEVICE, "no Vulkan device: no driver is installed");
    check(result, "starting Vulkan");
    return std::make_shared<Api>(loader, instance);
}

// One for the life of the process. Each instance loads and unloads every driver, which is slow, and which some drivers
// survive only a few times.
std::shared_ptr<const Api> own_instance() {
    static const auto& api = *new std::shared_ptr<const Api>(create_instance());
    return api;
}

// Discrete GPUs first, and software last.
std::vector<VkPhysicalDevice> physical_devices(const Api& api) {
    uint32_t count = 0;
    if (api.EnumeratePhysicalDevices(api.instance, &count, nullptr) < 0) return {};
    std::vector<VkPhysicalDevice> devices(count);
    check(api.EnumeratePhysicalDevices(api.instance, &count, devices.data()), "listing devices");
    std::ranges::stable_sort(devices, {}, [&](VkPhysicalDevice device) {
        VkPhysicalDeviceProperties properties{};
        api.GetPhysicalDeviceProperties(device, &properties);
        const VkPhysicalDeviceType type = properties.deviceType;
        return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0 : type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
    });
    return devices;
}

std::vector<DeviceInfo> list_devices(const DeviceOptions& options) {
    std::vector<DeviceInfo> infos;
    std::shared_ptr<const Api> api;
    std::vector<VkPhysicalDevice> devices;
    try {
        api = own_instance();
        devices = physical_devices(*api);
    } catch (const Error&) {
        return infos;
    }
    for (int index = 0; VkPhysicalDevice device : devices) {
        const std::string name = fmt::format("vulkan:{}", index++);
        try {
            infos.push_back(
                shader::describe(inspect(*api, device, name, options.kernels).capabilities, options.threads));
        } catch (const Error& error) {
            infos.push_back({.name = name, .problem = error.what()});
        }
    }
    return infos;
}

std::unique_ptr<Device> open_device(int index, const DeviceOptions& options) {
    const std::shared_ptr<const Api> api = own_instance();
    const std::vector<VkPhysicalDevice> devices = physical_devices(*api);
    if (index >= std::ssize(devices))
        fail(MOEBLAS_NO_DEVICE, "there is no vulkan:{}: this machine has {} Vulkan devices", index, devices.size());
    Offer offer = inspect(*api, devices[index], fmt::format("vulkan:{}", index), options.kernels);

    const float priority = 1;
    const VkDeviceQueueCreateInfo queue{
        VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, offer.queue_family, 1, &priority};
    const Features features(offer.capabilities.arithmetic);
    const VkDeviceCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = &features.core,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
        .enabledExtensionCount = offer.capabilities.arithmetic == Arithmetic::kMatrix ? 1U : 0U,
        .ppEnabledExtensionNames = &kMatrixExtension};
    Handles handles{.api = api, .physical_device = devices[index], .queue_family = offer.queue_family};
    check(api->CreateDevice(devices[index], &info, nullptr, &handles.device), "opening the device");
    handles.keep = {handles.device, [api](VkDevice old) { api->DestroyDevice(old, nullptr); }};
    api->GetDeviceQueue(handles.device, offer.queue_family, 0, &handles.queue);
    return shader::make_device(make_driver(std::move(handles), std::move(offer)), options.threads);
}

}  // namespace
}  // namespace moeblas::impl::vulkan

namespace moeblas::impl {

Backend vulkan_backend() { return {vulkan::list_devices, vulkan::open_device}; }

std::unique_ptr<Device> adopt_vulkan(const moeblas_vulkan_context& context, const DeviceOptions& options) {
    using namespace vulkan;
    const auto loader = context.get_instance_proc_addr != nullptr
                            ? reinterpret_cast<PFN_vkGetInstanceProcAddr>(context.get_instance_proc_addr)
                            : system_loader();
    if (loader == nullptr)
        fail(MOEBLAS_NO_DEVICE, "get_instance_proc_addr is NULL, and libvulkan.so.1 is not installed");
    const Handles handles{std::make_shared<Api>(loader, static_cast<VkInstance>(context.instance)),
                          static_cast<VkPhysicalDevice>(context.physical_device), static_cast<VkDevice>(context.device),
                          static_cast<VkQueue>(context.queue), context.queue_family};
    const std::vector<VkQueueFamilyProperties> families = queue_families(*handles.api, handles.physical_device);
    require(context.queue_family < families.size() &&
                (families[context.queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT) != 0,
            "queue_family must be one of the device's that can compute, but is {}", context.queue_family);
    static_assert(MOEBLAS_VULKAN_DOT == static_cast<int>(Arithmetic::kDot) &&
                  MOEBLAS_VULKAN_MATRIX == static_cast<int>(Arithmetic::kMatrix));
    Offer offer = inspect(*handles.api, handles.physical_device, "vulkan", options.kernels,
                          static_cast<Arithmetic>(context.tier), context.queue_family);
    return shader::make_device(make_driver(handles, std::move(offer)), options.threads);
}

}  // namespace moeblas::impl
