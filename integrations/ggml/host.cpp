#include "host.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "pages.hpp"

namespace moeblas::ggml {
namespace {

template <class Function>
void resolve(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find_symbol(name));
}

int known_api_version() {
    const char* version = call<const char*>("ggml_version");
    int major = -1;
    int minor = -1;
    std::sscanf(version, "%4d.%4d", &major, &minor);
    if (major == 0 && minor >= kOldestMinorVersion && minor <= kNewestMinorVersion) return Api2::kVersion;
    if (major == 1 && minor == 0) return Api3::kVersion;
    throw std::runtime_error(fmt::format("it knows ggml 0.{} to 0.{} and 1.0, but this program has {}",
                                         kOldestMinorVersion, kNewestMinorVersion, version));
}

std::string_view variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

Mode chosen_mode() {
    const std::string_view mode = variable("MOEBLAS_GGML_MODE");
    if (mode.empty() || mode == "auto") return Mode::kAuto;
    if (mode == "packed") return Mode::kPacked;
    if (mode == "borrowed") return Mode::kBorrowed;
    throw std::runtime_error(fmt::format("MOEBLAS_GGML_MODE must be auto, packed or borrowed, but is {:?}", mode));
}

std::optional<int64_t> chosen_cache_bytes() {
    const std::string_view text = variable("MOEBLAS_GGML_CACHE_MIB");
    if (text.empty()) return std::nullopt;
    uint32_t mebibytes = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), mebibytes);
    if (error != std::errc() || end != text.end())
        throw std::runtime_error(fmt::format("MOEBLAS_GGML_CACHE_MIB must be a whole number, but is {:?}", text));
    return int64_t{mebibytes} << 20;
}

std::optional<bool> chosen_cuda() {
    const std::string_view chosen = variable("MOEBLAS_GGML_CUDA");
    if (chosen.empty()) return std::nullopt;
    if (chosen != "0" && chosen != "1")
        throw std::runtime_error(fmt::format("MOEBLAS_GGML_CUDA must be 0 or 1, not '{}'", chosen));
    return chosen == "1";
}

}  // namespace

void* find_symbol(const char* name) {
    void* found = dlsym(RTLD_DEFAULT, name);
    // A program that loads ggml itself, as Python does, keeps it out of the global scope.
    for (const char* soname : {"libggml.so.1", "libggml.so.0", "libcuda.so.1"}) {
        if (void* library = found == nullptr ? dlopen(soname, RTLD_LAZY | RTLD_NOLOAD) : nullptr) {
            found = dlsym(library, name);
            dlclose(library);
        }
    }
    if (found == nullptr)
        throw std::runtime_error(fmt::format("this program has no shared ggml that exports {}", name));
    return found;
}

Host::Host()
    : mode(chosen_mode()),
      verbose(variable("MOEBLAS_GGML_VERBOSE") == "1"),
      uses_cuda(chosen_cuda()),
      cache_bytes(chosen_cache_bytes()),
      saves_addresses(mode == Mode::kAuto && addresses_are_scarce()),
      api_version(known_api_version()) {
    const char* batch = std::getenv("GGML_OP_OFFLOAD_MIN_BATCH");
    gpu_batch = batch != nullptr ? std::atoi(batch) : 32;
    resolve(op_name, "ggml_op_desc");
    resolve(buffer_init_, "ggml_backend_buffer_init");
    resolve(cpu_buffer_type, "ggml_backend_cpu_buffer_type");
    resolve(is_host_memory, "ggml_backend_buft_is_host");
    resolve(find_device, "ggml_backend_dev_by_type");
    check_layouts();
}

// Builds between two releases carry the older one's number, and forks carry any.
void Host::check_layouts() const {
    constexpr size_t kObjectHeader = 32;
    constexpr size_t kBytes = 192;
    const bool same_api = call<size_t>("ggml_backend_reg_count") == 0 ||
                          call<Registry*>("ggml_backend_reg_get", size_t{0})->api_version == api_version;
    bool agrees = same_api && call<size_t>("ggml_tensor_overhead") == kObjectHeader + sizeof(Tensor);
    if (agrees) {
        auto* buffer = call<Buffer*>("ggml_backend_buft_alloc_buffer", cpu_buffer_type(), kBytes);
        agrees = buffer != nullptr && fields(buffer).type == cpu_buffer_type() && fields(buffer).bytes == kBytes;
        call<void>("ggml_backend_buffer_free", buffer);
    }
    if (!agrees) {
        throw std::runtime_error(
            fmt::format("this program's ggml is not laid out as release {} is", call<const char*>("ggml_version")));
    }
}

const BufferFields& Host::fields(const Buffer* buffer) const {
    const size_t table = with_api([]<class Api>(Api) { return sizeof(typename Api::BufferTable); });
    return *reinterpret_cast<const BufferFields*>(reinterpret_cast<const std::byte*>(buffer) + table);
}

Buffer* Host::make_buffer(BufferType* type, const BufferCalls& calls, void* context, size_t bytes) const {
    return with_api([&]<class Api>(Api) {
        using Init = Buffer* (*)(BufferType*, typename Api::BufferTable, void*, size_t);
        return reinterpret_cast<Init>(buffer_init_)(type, {calls}, context, bytes);
    });
}

const Host& host() {
    static const Host found;
    return found;
}

void confirm_loading() {
    // "DESCRIPTOR:INODE" of a socket. A program in between may have closed it, and opened a file under its number.
    const char* watcher = std::getenv("MOEBLAS_GGML_WATCHER");
    int descriptor = -1;
    uintmax_t inode = 0;
    struct stat status {};
    if (watcher == nullptr || std::sscanf(watcher, "%9d:%ju", &descriptor, &inode) != 2 ||
        fstat(descriptor, &status) != 0 || !S_ISSOCK(status.st_mode) || status.st_ino != inode) {
        return;
    }
    send(descriptor, "+", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

bool has_own_expert_cache() {
    std::ifstream arguments("/proc/self/cmdline");
    for (std::string argument; std::getline(arguments, argument, '\0');) {
        if (argument == "--moe-cache-mib") return true;
    }
    return !variable("LLAMA_ARG_MOE_CACHE_MIB").empty();
}

bool shares_with_gpu() {
    static const bool shares =
        host().mode == Mode::kAuto &&
        (host().find_device(DeviceKind::kGpu) != nullptr || host().find_device(DeviceKind::kIntegratedGpu) != nullptr);
    return shares;
}

}  // namespace moeblas::ggml
