#include "shader/runtime/cache.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "os/files.hpp"

namespace moeblas::impl::shader {
namespace {

constexpr uintmax_t kLargestEntry = 64 << 20;

// Empty where there is to be no cache.
std::filesystem::path folder() {
    if (const char* given = std::getenv("MOEBLAS_CACHE_DIR")) return given;
    for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "moeblas"}, {"HOME", ".cache/moeblas"}}) {
        const char* base = std::getenv(variable);
        if (base != nullptr && *base == '/') return std::filesystem::path(base) / below;
    }
    return {};
}

std::filesystem::path path_of(uint64_t key) { return folder() / fmt::format("{:016x}.kernel", key); }

}  // namespace

// FNV-1a.
uint64_t fingerprint(std::string_view bytes, uint64_t before) {
    for (const char byte : bytes) before = (before ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
    return before;
}

// A file is the binary and then its fingerprint. Drivers trust what they are given, so it is checked here.
std::string load_cached(uint64_t key) {
    if (folder().empty()) return {};
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(path_of(key), error);
    uint64_t stored = 0;
    if (error || size < sizeof(stored) || size > kLargestEntry) return {};
    std::string binary(size - sizeof(stored), '\0');
    std::ifstream file(path_of(key), std::ios::binary);
    file.read(binary.data(), std::ssize(binary)).read(reinterpret_cast<char*>(&stored), sizeof(stored));
    return file && stored == fingerprint(binary, key) ? binary : std::string();
}

void store_cached(uint64_t key, std::string_view binary) {
    if (folder().empty() || binary.empty()) return;
    const uint64_t check = fingerprint(binary, key);
    try_to_replace_file(path_of(key), std::string(binary).append(reinterpret_cast<const char*>(&check), sizeof(check)));
}

}  // namespace moeblas::impl::shader
