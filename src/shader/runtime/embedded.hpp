// Files that the build puts into the library: see embed.cmake.
#pragma once

#include <span>
#include <string_view>

namespace moeblas::impl::shader {

struct EmbeddedFile {
    std::string_view name;
    std::string_view bytes;  // aligned to 4
};

// Empty if there is no such file.
inline std::string_view find_file(std::span<const EmbeddedFile> files, std::string_view name) {
    for (const EmbeddedFile& file : files) {
        if (file.name == name) return file.bytes;
    }
    return {};
}

std::span<const EmbeddedFile> vulkan_files();
std::span<const EmbeddedFile> opencl_files();

}  // namespace moeblas::impl::shader
