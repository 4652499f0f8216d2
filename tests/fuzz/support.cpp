#include "support.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace moeblas::fuzz {

void expect(bool holds, std::string_view promise, std::string_view evidence) {
    if (holds) return;
    fmt::print(stderr, "Expected that {}: {:?}\n", promise, evidence);
    std::abort();
}

void expect_printable(std::string_view message) {
    for (const unsigned char byte : message) expect(byte >= ' ' && byte != 0x7f, "a message is escaped", message);
}

bool accepted(moeblas_status status) {
    if (status == MOEBLAS_OK) return true;
    expect(status != MOEBLAS_INTERNAL_ERROR && status != MOEBLAS_OUT_OF_MEMORY, "a refusal names its cause");
    expect_printable(moeblas_last_error());
    return false;
}

moeblas_device* cpu() {
    static moeblas_device* const kDevice = [] {
        moeblas_device* device = nullptr;
        expect(accepted(moeblas_device_open("cpu", nullptr, &device)), "the CPU opens");
        return device;
    }();
    return kDevice;
}

std::vector<std::string_view> split_input(const uint8_t* data, size_t size, size_t pieces) {
    constexpr std::string_view kCut = "\n--\n";
    std::vector<std::string_view> all{{reinterpret_cast<const char*>(data), size}};
    for (size_t at = 0; all.size() < pieces && (at = all.back().find(kCut)) != std::string_view::npos;) {
        const std::string_view both = all.back();
        all.back() = both.substr(0, at);
        all.push_back(both.substr(at + kCut.size()));
    }
    all.resize(pieces);
    return all;
}

Scratch::~Scratch() {
    for (const std::string& path : paths_) unlink(path.c_str());
}

const std::string& Scratch::folder() {
    static const struct Folder {
        std::string path = "scratch-XXXXXX";
        Folder() { expect(mkdtemp(path.data()) != nullptr, "a folder can be made here", path); }
        ~Folder() { rmdir(path.c_str()); }
    } kFolder;
    return kFolder.path;
}

std::string Scratch::write(std::string_view name, std::string_view bytes) {
    const std::string& path = paths_.emplace_back(fmt::format("{}/{}", folder(), name));
    std::FILE* file = std::fopen(path.c_str(), "wb");
    expect(file != nullptr && (bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file) == 1) &&
               std::fclose(file) == 0,
           "a file can be written", path);
    return path;
}

}  // namespace moeblas::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
    setenv("OMP_NUM_THREADS", "1", 1);
    return 0;
}
