#include "npy.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <memory>

#include "moeblas/moeblas.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

constexpr size_t kLongestHeader = 1 << 16;
constexpr size_t kMostAxes = 64;
constexpr int64_t kMostValues = int64_t{1} << 48;

// Reads in order and never seeks, so a pipe serves as well as a file.
class NpyFile {
public:
    explicit NpyFile(const std::string& path) : path_(path), file_(std::fopen(path.c_str(), "rb")) {
        if (!file_) fail("cannot open {:?}: {}", path, std::strerror(errno));
        const std::string start = read_up_to(kNpyMagic.size());
        if (start.starts_with("PK")) refuse("is an .npz archive, where one .npy array was expected");
        if (start != kNpyMagic) refuse(start.empty() ? "is empty" : "is not a NumPy .npy file");
        const char version = read(2)[0];
        if (version < 1 || version > 3) refuse(fmt::format("is .npy version {}, and 1 to 3 are supported", +version));
        uint32_t length = 0;
        const std::string length_bytes = read(version == 1 ? 2 : 4);
        std::memcpy(&length, length_bytes.data(), length_bytes.size());
        if (length > kLongestHeader)
            refuse(fmt::format("has a header of {} bytes, and the limit is {}", length, kLongestHeader));
        header_ = read(length);
        parse_header();
    }

    const std::vector<int64_t>& shape() const { return shape_; }
    // As in "f4", without the byte order.
    std::string_view type() const { return std::string_view(descr_).substr(1); }

    [[noreturn]] void refuse_type(const char* expected) const {
        refuse(fmt::format("has dtype {:?}, where {} was expected", descr_, expected));
    }

    // The values, in C order and this machine's byte order.
    template <class T>
    std::vector<T> values() {
        std::string bytes = read(count_ * sizeof(T));
        for (auto value = bytes.begin(); descr_[0] == '>' && value != bytes.end(); value += sizeof(T)) {
            std::reverse(value, value + sizeof(T));
        }
        std::vector<T> all(count_);
        if (!fortran_order_) {
            std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(all.data()));
            return all;
        }
        for (int64_t from = 0; from < count_; ++from) {
            int64_t to = 0;
            for (int64_t rest = from; const int64_t length : shape_) {
                to = to * length + rest % length;
                rest /= length;
            }
            std::memcpy(&all[to], &bytes[from * sizeof(T)], sizeof(T));
        }
        return all;
    }

private:
    struct Close {
        void operator()(std::FILE* file) const { std::fclose(file); }
    };

    [[noreturn]] void refuse(std::string_view problem) const { fail("{:?} {}", path_, problem); }

    // Memory grows with what arrives, not with what the header claims.
    std::string read_up_to(size_t count) {
        constexpr size_t kChunk = 1 << 22;
        std::string bytes;
        while (bytes.size() < count && std::feof(file_.get()) == 0) {
            const size_t had = bytes.size();
            bytes.resize(std::min(count, had + kChunk));
            bytes.resize(had + std::fread(&bytes[had], 1, bytes.size() - had, file_.get()));
            if (std::ferror(file_.get()) != 0) fail("cannot read {:?}: {}", path_, std::strerror(errno));
        }
        return bytes;
    }

    std::string read(size_t count) {
        std::string bytes = read_up_to(count);
        if (bytes.size() < count)
            refuse(fmt::format("is truncated: {} more bytes were expected", count - bytes.size()));
        return bytes;
    }

    // The header is a Python dict. This is its text from a key's value on.
    std::string_view after(std::string_view key) const {
        const size_t colon = header_.find(':', header_.find(key));
        const size_t value = colon == std::string::npos ? colon : header_.find_first_not_of(' ', colon + 1);
        if (value == std::string::npos) refuse(fmt::format("is damaged: its header has no {}", key));
        return std::string_view(header_).substr(value);
    }

    void parse_header() {
        const std::string_view descr = after("descr");
        if (descr[0] == '[') refuse("holds records, where plain numbers were expected");
        descr_ = descr.substr(1, descr.find(descr[0], 1) - 1);
        if (descr_.find_first_of("<>|=") != 0) refuse_type("a number type");
        const std::string_view order = after("fortran_order");
        fortran_order_ = order.starts_with("True");
        if (!fortran_order_ && !order.starts_with("False"))
            refuse("is damaged: its fortran_order is not True or False");

        std::string_view tuple = after("shape");
        if (tuple[0] != '(' || tuple.find(')') == std::string_view::npos)
            refuse("is damaged: its shape is not a tuple");
        tuple = tuple.substr(0, tuple.find(')') + 1);
        int64_t extent = 1;  // as if axes of 0 were 1, so that no product of axes overflows
        for (size_t at = 1; tuple[at = tuple.find_first_not_of(", L", at)] != ')';) {
            int64_t length = -1;
            at = std::from_chars(&tuple[at], &tuple.back(), length).ptr - tuple.data();
            if (length < 0 || length > kMostValues / extent || shape_.size() == kMostAxes) {
                refuse(fmt::format("is damaged: its shape is {:?}", tuple.substr(0, 80)));
            }
            shape_.push_back(length);
            extent *= std::max<int64_t>(length, 1);
            count_ *= length;
        }
    }

    std::string path_;
    std::unique_ptr<std::FILE, Close> file_;
    std::string header_, descr_;
    bool fortran_order_ = false;
    std::vector<int64_t> shape_;
    int64_t count_ = 1;
};

template <class T>
NpyArray<int32_t> read_ids_of(NpyFile& file) {
    NpyArray<int32_t> ids{file.shape()};
    for (const T id : file.values<T>())
        ids.values.push_back(std::in_range<int32_t>(id) ? static_cast<int32_t>(id) : -1);
    return ids;
}

}  // namespace

NpyArray<float> read_npy_floats(const std::string& path) {
    NpyFile file(path);
    if (file.type() == "f4") return {file.shape(), file.values<float>()};
    if (file.type() == "f8") {
        const std::vector<double> wide = file.values<double>();
        return {file.shape(), std::vector<float>(wide.begin(), wide.end())};
    }
    if (file.type() == "V2") file.refuse_type("a float type that .npy can name (convert bfloat16 to float32)");
    if (file.type() != "f2") file.refuse_type("float16, float32 or float64");
    const std::vector<uint16_t> bits = file.values<uint16_t>();
    if (bits.empty()) return {file.shape()};
    const int64_t columns = file.shape().empty() ? 1 : file.shape().back();
    return {file.shape(),
            reference::dequantize(
                {.type = MOEBLAS_F16, .rows = std::ssize(bits) / columns, .columns = columns, .data = bits.data()})};
}

NpyArray<int32_t> read_npy_ids(const std::string& path) {
    NpyFile file(path);
    if (file.type() == "i1") return read_ids_of<int8_t>(file);
    if (file.type() == "u1") return read_ids_of<uint8_t>(file);
    if (file.type() == "i2") return read_ids_of<int16_t>(file);
    if (file.type() == "u2") return read_ids_of<uint16_t>(file);
    // An unsigned value that wraps around is out of range either way.
    if (file.type() == "i4" || file.type() == "u4") return read_ids_of<int32_t>(file);
    if (file.type() == "i8" || file.type() == "u8") return read_ids_of<int64_t>(file);
    file.refuse_type("an integer type");
}

std::string npy_float_header(const std::vector<int64_t>& shape) {
    std::string text =
        fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({},), }}", fmt::join(shape, ", "));
    // The magic, version 1.0 and a 16-bit length come first, and the values start at a multiple of 64 bytes.
    const size_t prefix = kNpyMagic.size() + 4;
    text.append(63 - (prefix + text.size()) % 64, ' ');
    text += '\n';
    return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(text.size() & 0xff) +
           static_cast<char>(text.size() >> 8) + text;
}

}  // namespace moeblas::cli
