#include "checkpoint/mapped_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.hpp"

namespace moeblas::impl {
namespace {

struct Descriptor {
    int number;
    ~Descriptor() {
        if (number >= 0) close(number);
    }
};

[[noreturn]] void fail_to(const char* verb, const std::string& path) {
    const int cause = errno;
    fail(cause == ENOMEM ? MOEBLAS_OUT_OF_MEMORY : MOEBLAS_BAD_FILE, "cannot {} {:?}: {}", verb, path,
         std::generic_category().message(cause));
}

}  // namespace

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
    // Without O_NONBLOCK, opening a named pipe waits for a writer.
    const Descriptor file{open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status {};
    if (file.number < 0 || fstat(file.number, &status) != 0) fail_to("open", path_);
    if (!S_ISREG(status.st_mode)) {
        fail(MOEBLAS_BAD_FILE, "{:?} is a {}, where a file was expected", path_,
             S_ISDIR(status.st_mode) ? "directory" : "pipe or device");
    }
    if (status.st_size == 0) return;
    void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.number, 0);
    if (data == MAP_FAILED) fail_to("map", path_);
    data_ = data;
    size_ = status.st_size;
}

MappedFile::~MappedFile() {
    if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace moeblas::impl
