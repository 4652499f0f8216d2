#include "os/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#ifdef MOEBLAS_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace moeblas::impl {
namespace {

// AddressSanitizer does not know where a mapped file ends, unless it is told.
#ifdef MOEBLAS_SANITIZE
constexpr size_t kGuardBytes = 1 << 16;
#else
constexpr size_t kGuardBytes = 0;
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

struct Descriptor {
    int number;
    ~Descriptor() {
        if (number >= 0) close(number);
    }
};

// A new descriptor has the lowest free number, so this leaves the program at least half of those that it may open.
bool can_spare(int descriptor) {
    rlimit limit{};
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && std::cmp_less(descriptor, limit.rlim_cur / 2);
}

[[noreturn]] void fail_to(const char* verb, const std::string& path) {
    const int cause = errno;
    fail(cause == ENOMEM ? MOEBLAS_OUT_OF_MEMORY : MOEBLAS_BAD_FILE, "cannot {} {:?}: {}", verb, path,
         std::generic_category().message(cause));
}

}  // namespace

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
    // Without O_NONBLOCK, opening a named pipe waits for a writer.
    Descriptor file{open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status {};
    if (file.number < 0 || fstat(file.number, &status) != 0) fail_to("open", path_);
    if (!S_ISREG(status.st_mode)) {
        refuse_file(path_, "is a {}, where a file was expected",
                    S_ISDIR(status.st_mode) ? "directory" : "pipe or device");
    }
    std::error_code error;
    real_path_ = std::filesystem::canonical(path_, error);
    device_ = status.st_dev;
    inode_ = status.st_ino;
    written_ = status.st_mtim;
    if (status.st_size == 0) return;
    void* data = mmap(nullptr, status.st_size + kGuardBytes, PROT_READ, MAP_SHARED, file.number, 0);
    if (data == MAP_FAILED) fail_to("map", path_);
    data_ = data;
    size_ = status.st_size;
    if (can_spare(file.number)) descriptor_ = std::exchange(file.number, -1);
    ASAN_POISON_MEMORY_REGION(bytes().data() + size_, kGuardBytes);
}

MappedFile::~MappedFile() {
    if (descriptor_ >= 0) close(descriptor_);
    if (data_ == nullptr) return;
    ASAN_UNPOISON_MEMORY_REGION(data_, size_ + kGuardBytes);
    munmap(data_, size_ + kGuardBytes);
}

void MappedFile::require_unchanged() const {
    struct stat now {};
    const int failed = descriptor_ >= 0 ? fstat(descriptor_, &now) : stat(real_path_.c_str(), &now);
    if (failed != 0 || now.st_dev != device_ || now.st_ino != inode_) return;
    if (std::cmp_not_equal(now.st_size, size_) || now.st_mtim.tv_sec != written_.tv_sec ||
        now.st_mtim.tv_nsec != written_.tv_nsec)
        refuse_file(path_, "has changed since the model was opened: open the model again");
}

std::optional<FileStamp> stamp_of(const std::string& path) {
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) return {};
    FileStamp stamp{status.st_dev, status.st_ino, status.st_size, {}};
    stamp.changed += std::chrono::seconds(status.st_ctim.tv_sec) + std::chrono::nanoseconds(status.st_ctim.tv_nsec);
    return stamp;
}

bool is_there(const std::string& path) {
    struct stat status {};
    return lstat(path.c_str(), &status) == 0;
}

void forget_file_pages(const void* start, int64_t bytes) {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE));
    // A mapping starts on a page and has whole pages, so this stays inside it.
    if (bytes > 0) madvise(const_cast<char*>(static_cast<const char*>(start)) - skew, bytes + skew, MADV_DONTNEED);
}

void try_to_replace_file(const std::filesystem::path& path, std::string_view bytes) {
    std::error_code error;
    std::filesystem::create_directories(path.parent_path(), error);
    std::string temporary = path.string() + ".XXXXXX";
    const int descriptor = mkstemp(temporary.data());
    if (descriptor < 0) return;
    const bool written = write(descriptor, bytes.data(), bytes.size()) == std::ssize(bytes);
    if (close(descriptor) == 0 && written) std::filesystem::rename(temporary, path, error);
    std::filesystem::remove(temporary, error);
}

}  // namespace moeblas::impl
