#include "output_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <random>

#include "text.hpp"

namespace moeblas::cli {
namespace {

namespace fs = std::filesystem;

// Closes the file. Returns 0, or the first failure's errno.
int write_and_close(int file, std::initializer_list<std::string_view> pieces) {
    int error = 0;
    for (std::string_view rest : pieces) {
        while (!rest.empty() && error == 0) {
            const ssize_t written = ::write(file, rest.data(), rest.size());
            if (written >= 0) rest.remove_prefix(written);
            if (written < 0 && errno != EINTR) error = errno;
        }
    }
    // Else a crash soon after the rename could leave the new name on an empty file. Pipes cannot be synced.
    if (error == 0 && fsync(file) != 0 && errno != EINVAL && errno != EROFS) error = errno;
    return close(file) != 0 && error == 0 ? errno : error;
}

// /dev/stdout and /dev/fd lead here. Such a link stands for an open file, whatever name it shows.
bool lists_descriptors(const fs::path& folder) {
    return folder.filename() == "fd" && folder.native().starts_with("/proc/");
}

// Unlike fs::weakly_canonical, it follows a link to a file that does not exist yet, and stops at a descriptor.
fs::path follow_links(fs::path path, std::error_code& error) {
    for (;;) {
        path = fs::canonical(fs::absolute(path).parent_path(), error) / path.filename();
        if (std::error_code absent; error || lists_descriptors(path.parent_path()) || !fs::is_symlink(path, absent))
            return path;
        path = path.parent_path() / fs::read_symlink(path);
    }
}

volatile std::sig_atomic_t held_signal = 0;

// Makes an interrupt wait until the temporary file has been renamed or removed.
class HoldSignals {
public:
    HoldSignals() {
        for (Held& held : held_) held.handler = std::signal(held.signal, [](int signal) { held_signal = signal; });
    }
    ~HoldSignals() {
        for (const Held& held : held_) std::signal(held.signal, held.handler);
        if (held_signal != 0) std::raise(held_signal);
    }

private:
    struct Held {
        int signal;
        void (*handler)(int);
    };
    Held held_[3] = {{SIGINT}, {SIGTERM}, {SIGHUP}};
};

}  // namespace

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
    std::error_code error;
    const fs::file_status status = fs::status(path_, error);
    if (error && (path_.empty() || error.value() != ENOENT)) refuse(error.value());
    if (fs::is_directory(status)) refuse(EISDIR);
    const fs::path target = follow_links(path_, error);
    if (error) refuse(error.value());
    const bool is_open_file = lists_descriptors(target.parent_path());
    if (is_open_file && !fs::exists(status)) refuse(EBADF);
    if (is_open_file && *std::next(target.begin(), 2) == fs::read_symlink("/proc/self")) {
        descriptor_ = std::stoi(target.filename());
        if ((fcntl(descriptor_, F_GETFL) & O_ACCMODE) == O_RDONLY) refuse(EBADF);
        return;
    }
    if (fs::exists(status) && access(path_.c_str(), W_OK) != 0) refuse(errno);
    if (is_open_file || fs::is_other(status)) return;
    target_ = target;
    if (access(target_.parent_path().c_str(), W_OK | X_OK) != 0) refuse(errno);
}

void OutputFile::write(std::initializer_list<std::string_view> pieces) const {
    if (target_.empty()) {
        const int file = descriptor_ >= 0 ? dup(descriptor_) : open(path_.c_str(), O_WRONLY | O_APPEND);
        if (const int error = file < 0 ? errno : write_and_close(file, pieces)) refuse(error);
        return;
    }
    const HoldSignals hold;
    const fs::path temporary = target_.parent_path() / fmt::format(".moeblas-{:08x}.tmp", std::random_device()());
    const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (file < 0) refuse(errno);
    std::error_code absent;
    if (const fs::file_status old = fs::status(target_, absent); !absent)
        fs::permissions(temporary, old.permissions(), absent);
    int error = write_and_close(file, pieces);
    if (error == 0 && std::rename(temporary.c_str(), target_.c_str()) != 0) error = errno;
    if (error != 0) {
        unlink(temporary.c_str());
        refuse(error);
    }
}

void OutputFile::refuse(int error_number) const { fail("cannot write {:?}: {}", path_, std::strerror(error_number)); }

}  // namespace moeblas::cli
