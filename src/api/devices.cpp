// The registry of back ends, and the calls on a device: memory, streams and measurement.
#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"
#include "backend/registry.hpp"
#include "moeblas/measure.h"
#include "os/openmp.hpp"
#include "os/parallel.hpp"
#include "os/processors.hpp"

namespace moeblas::impl {
namespace {

struct Family {
    std::string_view name;
    const char* kernels_variable;
    Backend (*backend)();  // null where it was not built
};

constexpr auto kFamilies = std::to_array<Family>({
    {"cpu", "MOEBLAS_ISA", cpu_backend},
    {"cuda", "MOEBLAS_CUDA_KERNELS", MOEBLAS_WITH_CUDA ? cuda_backend : nullptr},
    {"vulkan", "MOEBLAS_VULKAN_KERNELS", MOEBLAS_WITH_VULKAN ? vulkan_backend : nullptr},
    {"opencl", "MOEBLAS_OPENCL_KERNELS", MOEBLAS_WITH_OPENCL ? opencl_backend : nullptr},
});

const Family* find_family(std::string_view name) { return std::ranges::find(kFamilies, name, &Family::name); }

DeviceOptions read_options(const Family& family, const moeblas_device_options* options) {
    const moeblas_device_options given = read_optional_struct(options, "options");
    check_range(given.threads, 0, kMaxThreads, "threads");
    const int threads = given.threads > 0 ? given.threads : default_threads();
    const bool batch_dependent = given.batch_dependent != 0;
    if (given.kernels != nullptr && *given.kernels != '\0')
        return {threads, {given.kernels, "kernels"}, batch_dependent};
    const char* variable = std::getenv(family.kernels_variable);
    return {threads, {variable != nullptr ? variable : "", family.kernels_variable}, batch_dependent};
}

std::vector<DeviceInfo> list_devices(bool usable) {
    std::vector<DeviceInfo> all;
    for (const Family& family : kFamilies) {
        if (family.backend == nullptr) continue;
        for (DeviceInfo& info : family.backend().list(read_options(family, nullptr)))
            if (info.problem.empty() == usable) all.push_back(std::move(info));
    }
    return all;
}

DeviceInfo listed_device(bool usable, int32_t index) {
    const std::vector<DeviceInfo> all = list_devices(usable);
    check_range(index, 0, std::ssize(all) - 1, "index");
    return all[index];
}

[[noreturn]] void fail_unbuilt(std::string_view family) {
    std::string option(family);
    for (char& letter : option) letter = static_cast<char>(letter - 'a' + 'A');
    fail(MOEBLAS_NO_DEVICE, "this build has no {} back end (configure with -DMOEBLAS_{}=ON)", family, option);
}

moeblas_device* make_handle(std::unique_ptr<Device> device) {
    const DeviceInfo info = device->info();
    return new moeblas_device{std::make_shared<OpenDevice>(OpenDevice{std::move(device), info})};
}

std::unique_ptr<Device> open_device(std::string_view name, const moeblas_device_options* options) {
    const Family* family = find_family(name.substr(0, name.find(':')));
    int index = 0;
    bool well_formed = family != kFamilies.end();
    if (well_formed && family->name != name) {
        const char* const last = name.data() + name.size();
        const auto [end, error] = std::from_chars(name.data() + family->name.size() + 1, last, index);
        well_formed = error == std::errc() && end == last && index >= 0;
    }
    if (!well_formed) {
        std::string names;
        for (const Family& known : kFamilies) names.append(known.name).append(", ");
        fail(MOEBLAS_INVALID_ARGUMENT, "the device must be {}or one of those and :N, but is {:?}", names, name);
    }
    const DeviceOptions chosen = read_options(*family, options);
    if (family->backend == nullptr) fail_unbuilt(family->name);
    return family->backend().open(index, chosen);
}

void write_info(const DeviceInfo& from, moeblas_device_info* to) {
    moeblas_device_info info{.memory_bytes = from.memory_bytes, .threads = from.threads};
    from.name.copy(info.name, sizeof(info.name) - 1);
    from.description.copy(info.description, sizeof(info.description) - 1);
    from.kernels.copy(info.kernels, sizeof(info.kernels) - 1);
    write_struct(to, info, "info");
}

Address checked_buffer(const moeblas_buffer& buffer, const void* host, int64_t bytes) {
    require(bytes >= 0 && bytes <= buffer.bytes, "bytes must be from 0 to the buffer's {}, but is {}", buffer.bytes,
            bytes);
    check_range(buffer.offset, 0, kMaxBytes, "the buffer's offset");
    require(bytes == 0 || (buffer.data != nullptr && host != nullptr), "neither side of a copy may be NULL");
    return {buffer.data, buffer.offset};
}

struct OpenMpThreads : moeblas_threads {
    OpenMpThreads(const char* object, int32_t threads)
        : moeblas_threads{sizeof(moeblas_threads), threads, this, run}, openmp(object) {}

    static void run(void* pool, int32_t tasks, OpenMp::Task task, void* data) {
        const auto& self = *static_cast<const OpenMpThreads*>(pool);
        self.openmp.run(self.count, tasks, task, data);
    }

    OpenMp openmp;
};

}  // namespace

std::function<void(Stream)> checked_work(moeblas_work work, void* data) {
    require(work != nullptr, "work must not be NULL");
    return [=](Stream stream) {
        const moeblas_status status = work(data, stream);
        if (status != MOEBLAS_OK) fail(status, "the work failed: {}", moeblas_last_error());
    };
}

const DeviceRef& checked_device(const moeblas_device* device) { return deref(device, "device").open; }

CheckedStream::CheckedStream(const OpenDevice& device, moeblas_stream stream) : stream_(stream) {
    if (!device.is_host() || stream == nullptr) return;
    threads_ = read_struct(static_cast<const moeblas_threads*>(stream), "threads");
    check_range(threads_.count, 1, kMaxThreads, "threads.count");
    require(threads_.parallel_for != nullptr, "threads.parallel_for must not be NULL");
}

}  // namespace moeblas::impl

using namespace moeblas::impl;

void moeblas_set_interrupt_check(moeblas_interrupt_check check, void* data) { set_interrupt_check(check, data); }

moeblas_stream moeblas_threads_stream(const moeblas_threads* threads) { return const_cast<moeblas_threads*>(threads); }

moeblas_status moeblas_openmp_threads_create(const char* object, int32_t count, moeblas_threads** threads) {
    return guard(__func__, [&] {
        deref(threads, "threads") = nullptr;
        check_range(count, 1, kMaxThreads, "count");
        *threads = new OpenMpThreads(&deref(object, "object"), count);
    });
}

void moeblas_openmp_threads_destroy(moeblas_threads* threads) { delete static_cast<OpenMpThreads*>(threads); }

moeblas_status moeblas_device_count(int32_t* count) {
    return guard(__func__, [&] { deref(count, "count") = static_cast<int32_t>(list_devices(true).size()); });
}

moeblas_status moeblas_device_at(int32_t index, moeblas_device_info* info) {
    return guard(__func__, [&] { write_info(listed_device(true, index), info); });
}

moeblas_status moeblas_unusable_device_count(int32_t* count) {
    return guard(__func__, [&] { deref(count, "count") = static_cast<int32_t>(list_devices(false).size()); });
}

moeblas_status moeblas_unusable_device_at(int32_t index, moeblas_unusable_device_info* info) {
    return guard(__func__, [&] {
        const DeviceInfo found = listed_device(false, index);
        moeblas_unusable_device_info written{};
        found.name.copy(written.name, sizeof(written.name) - 1);
        found.problem.copy(written.reason, sizeof(written.reason) - 1);
        write_struct(info, written, "info");
    });
}

moeblas_status moeblas_device_open(const char* name, const moeblas_device_options* options, moeblas_device** device) {
    return guard(__func__, [&] {
        deref(device, "device") = nullptr;
        *device = make_handle(open_device(&deref(name, "name"), options));
    });
}

moeblas_status moeblas_device_adopt_vulkan(const moeblas_vulkan_context* context, const moeblas_device_options* options,
                                           moeblas_device** device) {
    return guard(__func__, [&] {
        deref(device, "device") = nullptr;
        [[maybe_unused]] const DeviceOptions chosen = read_options(*find_family("vulkan"), options);
        const moeblas_vulkan_context given = read_struct(context, "context");
        require(given.instance != nullptr && given.physical_device != nullptr && given.device != nullptr &&
                    given.queue != nullptr,
                "instance, physical_device, device and queue must not be NULL");
        check_range(given.tier, MOEBLAS_VULKAN_PLAIN, MOEBLAS_VULKAN_MATRIX, "tier");
#if MOEBLAS_WITH_VULKAN
        *device = make_handle(adopt_vulkan(given, chosen));
#else
        fail_unbuilt("vulkan");
#endif
    });
}

moeblas_status moeblas_device_adopt_opencl(void* queue, const moeblas_device_options* options,
                                           moeblas_device** device) {
    return guard(__func__, [&] {
        deref(device, "device") = nullptr;
        [[maybe_unused]] const DeviceOptions chosen = read_options(*find_family("opencl"), options);
        require(queue != nullptr, "queue must not be NULL");
#if MOEBLAS_WITH_OPENCL
        *device = make_handle(adopt_opencl(queue, chosen));
#else
        fail_unbuilt("opencl");
#endif
    });
}

void moeblas_device_close(moeblas_device* device) { delete device; }

moeblas_status moeblas_device_describe(const moeblas_device* device, moeblas_device_info* info) {
    return guard(__func__, [&] { write_info(checked_device(device)->info, info); });
}

moeblas_status moeblas_buffer_allocate(moeblas_device* device, int64_t bytes, moeblas_buffer* buffer) {
    return guard(__func__, [&] {
        deref(buffer, "buffer") = {};
        Device& backend = *checked_device(device)->backend;
        check_range(bytes, 0, kMaxBytes, "bytes");
        if (bytes > 0) *buffer = {backend.allocate(bytes), 0, bytes};
    });
}

void moeblas_buffer_free(moeblas_device* device, moeblas_buffer buffer) {
    if (device != nullptr && buffer.data != nullptr) device->open->backend->free(buffer.data);
}

moeblas_status moeblas_buffer_write(moeblas_device* device, moeblas_buffer to, const void* from, int64_t bytes) {
    return guard(__func__, [&] {
        Device& backend = *checked_device(device)->backend;
        const Address address = checked_buffer(to, from, bytes);
        if (bytes > 0) backend.write(address, from, bytes);
    });
}

moeblas_status moeblas_buffer_read(moeblas_device* device, moeblas_buffer from, void* to, int64_t bytes) {
    return guard(__func__, [&] {
        Device& backend = *checked_device(device)->backend;
        const Address address = checked_buffer(from, to, bytes);
        if (bytes > 0) backend.read(address, to, bytes);
    });
}

moeblas_status moeblas_stream_wait(moeblas_device* device, moeblas_stream stream) {
    return guard(__func__, [&] { checked_device(device)->backend->wait(stream); });
}

moeblas_status moeblas_measure_ceilings(moeblas_device* device, moeblas_ceilings* ceilings) {
    return guard(__func__, [&] {
        write_struct(ceilings, {}, "ceilings");  // a bad struct is refused before the wait
        const Ceilings found = checked_device(device)->backend->measure_ceilings();
        write_struct(ceilings, {0, found.bytes_per_second, found.operations_per_second}, "ceilings");
    });
}

moeblas_status moeblas_measure_time(moeblas_device* device, moeblas_work work, void* data, int32_t runs,
                                    double* seconds) {
    return guard(__func__, [&] {
        const auto run = checked_work(work, data);
        require(runs > 0, "runs must be 1 or more, but is {}", runs);
        checked_device(device)->backend->measure_time(run, {&deref(seconds, "seconds"), static_cast<size_t>(runs)});
    });
}
