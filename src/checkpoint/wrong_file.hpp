#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace moeblas::impl {

// What a file that is not of the expected kind seems to be.
inline std::string describe_stranger(std::string_view bytes) {
    if (bytes.empty()) return "it is empty";
    if (bytes.starts_with("version https://git-lfs")) {
        return "it is a Git LFS pointer, which stands in for the model: fetch the real file with `git lfs pull`";
    }
    if (bytes.starts_with("<!") || bytes.starts_with("<html")) return "it is a web page: the download failed";
    if (bytes.starts_with("\x93NUMPY")) return "it is a NumPy array";
    if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return "it is UTF-16 text, not UTF-8";
    return fmt::format("it starts with {:?}", bytes.substr(0, 4));
}

}  // namespace moeblas::impl
