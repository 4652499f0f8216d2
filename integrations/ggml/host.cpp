#include "host.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <stdexcept>

#include "pages.hpp"

namespace moeblas::ggml {
namespace {

// Looked up rather than linked, so that one build serves every version, and a missing function gets a clear message.
template <class Function>
void resolve(Function*& function, const char* name) {
    void* found = dlsym(RTLD_DEFAULT, name);
    // A program that loads ggml itself, as Python does, keeps it out of the global scope.
    if (void* library = found == nullptr ? dlopen("libggml.so.0", RTLD_LAZY | RTLD_NOLOAD) : nullptr) {
        found = dlsym(library, name);
        dlclose(library);
    }
    if (found == nullptr)
        throw std::runtime_error(fmt::format("this program has no shared ggml that exports {}", name));
    function = reinterpret_cast<Function*>(found);
}

void check_version() {
    const char* (*version)() = nullptr;
    resolve(version, "ggml_version");
    int minor = 0;
    if (std::sscanf(version(), "0.%4d", &minor) == 1 && minor >= kOldestMinorVersion && minor <= kNewestMinorVersion)
        return;
    throw std::runtime_error(fmt::format("it knows ggml 0.{} to 0.{}, but this program has {}", kOldestMinorVersion,
                                         kNewestMinorVersion, version()));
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

}  // namespace

Host::Host()
    : mode(chosen_mode()),
      verbose(variable("MOEBLAS_GGML_VERBOSE") == "1"),
      saves_addresses(mode == Mode::kAuto && addresses_are_scarce()) {
    const char* batch = std::getenv("GGML_OP_OFFLOAD_MIN_BATCH");
    gpu_batch = batch != nullptr ? std::atoi(batch) : 32;
    check_version();
    resolve(op_name, "ggml_op_desc");
    resolve(make_buffer, "ggml_backend_buffer_init");
    resolve(cpu_buffer_type, "ggml_backend_cpu_buffer_type");
    resolve(is_host_memory, "ggml_backend_buft_is_host");
    resolve(find_device, "ggml_backend_dev_by_type");
}

const Host& host() {
    static const Host found;
    return found;
}

bool shares_with_gpu() {
    static const bool shares =
        host().mode == Mode::kAuto &&
        (host().find_device(DeviceKind::kGpu) != nullptr || host().find_device(DeviceKind::kIntegratedGpu) != nullptr);
    return shares;
}

}  // namespace moeblas::ggml
