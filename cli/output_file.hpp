#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

namespace moeblas::cli {

// A file that is written whole or not at all: it is made under another name, and renamed when complete. A pipe or a
// device is written directly.
class OutputFile {
public:
    // Fails at once for a path that cannot be written, before any work is spent on it. Creates nothing.
    explicit OutputFile(std::string path);

    void write(std::initializer_list<std::string_view> pieces) const;

private:
    [[noreturn]] void refuse(int error_number) const;

    std::string path_;
    std::filesystem::path target_;  // with symbolic links followed; empty for a pipe or a device
};

}  // namespace moeblas::cli
