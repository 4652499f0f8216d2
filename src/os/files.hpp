#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace moeblas::impl {

// A whole regular file, mapped read-only.
class MappedFile {
public:
    explicit MappedFile(std::string path);
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;
    ~MappedFile();

    const std::string& path() const { return path_; }
    std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }
    // Fails if the file has been written to since it was mapped, as reading it could then crash. A file that has been
    // deleted, or replaced by another, lives on in the mapping.
    void require_unchanged() const;

private:
    std::string path_;
    // A model may have more files than a process may open. Those without a descriptor are found by their real path.
    int descriptor_ = -1;
    std::string real_path_;
    uint64_t device_ = 0, inode_ = 0;
    timespec written_{};
    void* data_ = nullptr;
    size_t size_ = 0;
};

// What tells one state of a file or folder from another. Unlike the time of writing, no program can set `changed`.
struct FileStamp {
    uint64_t device, inode;
    int64_t bytes;
    std::chrono::time_point<std::chrono::system_clock, std::chrono::nanoseconds> changed;

    bool operator==(const FileStamp&) const = default;
};
// Of what a link leads to. Empty if that is not there.
std::optional<FileStamp> stamp_of(const std::string& path);

// True for a broken link too, so that opening it says what is wrong.
bool is_there(const std::string& path);

// Takes a part of a mapped file out of the process's resident memory. It is read again when it is next used.
void forget_file_pages(const void* start, int64_t bytes);

template <class... Args>
[[noreturn]] void refuse_file(const std::string& path, fmt::format_string<Args...> format, Args&&... args) {
    fail(MOEBLAS_BAD_FILE, "{:?} {}", path, fmt::format(format, std::forward<Args>(args)...));
}

// For caches: other processes see the old file or the whole new one, and a failure is ignored.
void try_to_replace_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace moeblas::impl
