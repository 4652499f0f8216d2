#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

namespace moeblas::cli {

// A file that is written whole or not at all: it is made under another name, and renamed when complete. A pipe, a
// device or an open descriptor such as /dev/stdout is written directly.
class OutputFile {
public:
    // Fails at once for a path that cannot be written, before any work is spent on it. Creates nothing.
    explicit OutputFile(std::string path);

    void write(std::initializer_list<std::string_view> pieces) const;

private:
    [[noreturn]] void refuse(int error_number) const;

    std::string path_;
    std::filesystem::path target_;  // with symbolic links followed; empty where it is written directly
    int descriptor_ = -1;           // of this process, if the path names one
};

}  // namespace moeblas::cli
