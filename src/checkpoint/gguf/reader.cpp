#include "checkpoint/gguf/reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "base/sizes.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/wrong_file.hpp"

namespace moeblas::impl::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

enum ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };
constexpr std::array<uint64_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

// Every tensor type of the container, so that any file can be sized and described. src/formats has those that run.
struct TensorType {
    uint32_t number;
    const char* name;
    int64_t block_values, block_bytes;
};
constexpr auto kTensorTypes = std::to_array<TensorType>({
    {0, "f32", 1, 4},         {1, "f16", 1, 2},         {2, "q4_0", 32, 18},      {3, "q4_1", 32, 20},
    {6, "q5_0", 32, 22},      {7, "q5_1", 32, 24},      {8, "q8_0", 32, 34},      {9, "q8_1", 32, 36},
    {10, "q2_k", 256, 84},    {11, "q3_k", 256, 110},   {12, "q4_k", 256, 144},   {13, "q5_k", 256, 176},
    {14, "q6_k", 256, 210},   {15, "q8_k", 256, 292},   {16, "iq2_xxs", 256, 66}, {17, "iq2_xs", 256, 74},
    {18, "iq3_xxs", 256, 98}, {19, "iq1_s", 256, 50},   {20, "iq4_nl", 32, 18},   {21, "iq3_s", 256, 110},
    {22, "iq2_s", 256, 82},   {23, "iq4_xs", 256, 136}, {24, "i8", 1, 1},         {25, "i16", 1, 2},
    {26, "i32", 1, 4},        {27, "i64", 1, 8},        {28, "f64", 1, 8},        {29, "iq1_m", 256, 56},
    {30, "bf16", 1, 2},       {34, "tq1_0", 256, 54},   {35, "tq2_0", 256, 66},   {39, "mxfp4", 32, 17},
    {40, "nvfp4", 64, 36},    {41, "q1_0", 128, 18},    {42, "q2_0", 64, 18},     {43, "f8_e4m3", 1, 1},
});

template <class T>
T load(std::string_view bytes) {
    T value;
    std::memcpy(&value, bytes.data(), sizeof(T));
    return value;
}

// One file's header. Nothing is sized by a count from the file before that count has been checked.
class Header {
public:
    explicit Header(const MappedFile& file) : file_(file), bytes_(file.bytes()) {
        if (!bytes_.starts_with("GGUF")) refuse("is not a GGUF file: {}", describe_stranger(bytes_));
        take(4);
        const auto version = read<uint32_t>();
        if (version == 2U << 24 || version == 3U << 24) refuse("is big-endian GGUF, which is not supported");
        if (version != 2 && version != 3) refuse("is GGUF version {}, and versions 2 and 3 are supported", version);
        const uint64_t tensors = within(read<uint64_t>(), kMaxTensors, "tensor count");
        const uint64_t keys = within(read<uint64_t>(), kMaxGgufKeys, "metadata key count");
        for (uint64_t key = 0; key < keys; ++key) read_key();
        for (uint64_t tensor = 0; tensor < tensors; ++tensor) read_entry();
        place_tensors();
    }

    const Metadata& metadata() const { return metadata_; }

    void move_tensors_to(Model& model) {
        within(model.tensors.size() + entries_.size(), kMaxTensors, "tensor count");
        for (Entry& entry : entries_) {
            if (!model.add(std::move(entry.tensor)))
                refuse("is damaged: tensor {:?} occurs twice", model.tensors.back().name);
        }
    }

    template <class... Args>
    [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
        refuse_file(file_.path(), format, std::forward<Args>(args)...);
    }

private:
    struct Entry {
        FileTensor tensor;
        uint64_t offset;
        std::optional<uint64_t> bytes;  // none if the type is unknown
    };

    uint64_t within(uint64_t count, uint64_t limit, const char* what) const {
        if (count > limit) refuse("is damaged: its header gives a {} of {}, and the limit is {}", what, count, limit);
        return count;
    }

    std::string_view take(uint64_t count) {
        within(at_ + count, kMaxGgufHeaderBytes, "size in bytes");
        if (count > bytes_.size() - at_) {
            refuse("is truncated: it ends after {} bytes, inside its header (was the download cut off?)",
                   bytes_.size());
        }
        at_ += count;
        return bytes_.substr(at_ - count, count);
    }

    template <class T>
    T read() {
        return load<T>(take(sizeof(T)));
    }

    std::string_view read_name() { return take(within(read<uint64_t>(), kMaxNameBytes, "name length")); }

    uint32_t read_value_type() {
        const auto type = read<uint32_t>();
        if (type >= kValueBytes.size()) refuse("is damaged: its metadata has a value of unknown type {}", type);
        return type;
    }

    void skip_values(uint32_t type, uint64_t count, int depth) {
        take(count * kValueBytes[type]);
        for (uint64_t index = 0; type == kString && index < count; ++index) {
            take(within(read<uint64_t>(), kMaxGgufHeaderBytes, "string length"));
        }
        for (uint64_t index = 0; type == kArray && index < count; ++index) {
            within(depth + 1, kMaxGgufArrayDepth, "depth of nested arrays");
            const uint32_t element_type = read_value_type();
            skip_values(element_type, within(read<uint64_t>(), kMaxGgufHeaderBytes, "metadata array length"),
                        depth + 1);
        }
    }

    void read_key() {
        const std::string_view key = read_name();
        const uint32_t type = read_value_type();
        const uint64_t start = at_;
        skip_values(type, 1, 0);
        if (!metadata_.add(key, {type, bytes_.substr(start, at_ - start)}))
            refuse("is damaged: key {:?} occurs twice", key);
    }

    void read_entry() {
        Entry& entry = entries_.emplace_back();
        FileTensor& tensor = entry.tensor;
        tensor.name = read_name();
        if (tensor.name.find('\0') != std::string::npos) refuse("is damaged: it has a tensor named {:?}", tensor.name);
        tensor.shape.resize(within(read<uint32_t>(), kMaxAxes, "dimension count"));
        std::generate(tensor.shape.rbegin(), tensor.shape.rend(), [&] { return read<int64_t>(); });
        if (!is_within_limit(tensor.shape)) {
            refuse("is damaged: tensor {:?} has shape [{}], which is past the limit of 2^48 values", tensor.name,
                   fmt::join(tensor.shape, ", "));
        }
        const auto number = read<uint32_t>();
        entry.offset = read<uint64_t>();
        const auto* type = std::find_if(kTensorTypes.begin(), kTensorTypes.end(),
                                        [&](const TensorType& known) { return known.number == number; });
        if (type == kTensorTypes.end()) {
            tensor.type_name = fmt::format("unknown_{}", number);
            return;
        }
        tensor.type = static_cast<moeblas_type>(number);
        tensor.type_name = type->name;
        const int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
        if (columns % type->block_values != 0) {
            refuse("is damaged: tensor {:?} has rows of {} values, and {} needs a multiple of {}", tensor.name, columns,
                   type->name, type->block_values);
        }
        entry.bytes = TensorView(tensor).size() / type->block_values * type->block_bytes;
    }

    void place_tensors() {
        const int64_t alignment = metadata_.integer("general.alignment").value_or(32);
        if (alignment < 1 || alignment > kMaxAlignment) refuse("is damaged: its alignment is {}", alignment);
        const uint64_t start = round_up(at_, alignment);
        std::vector<Entry*> in_order;
        for (Entry& entry : entries_) in_order.push_back(&entry);
        std::sort(in_order.begin(), in_order.end(), [](const Entry* a, const Entry* b) {
            return std::pair(a->offset, a->bytes) < std::pair(b->offset, b->bytes);
        });
        uint64_t end = 0;
        for (const Entry* entry : in_order) {
            if (entry->offset < end || entry->offset % alignment != 0 || entry->offset > kMaxValues) {
                refuse(
                    "is damaged: tensor {:?} has offset {}, which is unaligned, inside another tensor or out of reach",
                    entry->tensor.name, entry->offset);
            }
            end = entry->offset + entry->bytes.value_or(0);
        }
        if (!entries_.empty() && start + end > bytes_.size()) {
            refuse("is truncated: its tensors need {} bytes, and it has {} (was the download cut off?)", start + end,
                   bytes_.size());
        }
        for (Entry& entry : entries_) {
            if (entry.bytes) entry.tensor.bytes = bytes_.substr(start + entry.offset, *entry.bytes);
        }
    }

    const MappedFile& file_;
    std::string_view bytes_;
    uint64_t at_ = 0;
    Metadata metadata_;
    std::vector<Entry> entries_;
};

std::string part_suffix(int64_t part, int64_t parts) { return fmt::format("-{:05}-of-{:05}.gguf", part + 1, parts); }

// The parts lie side by side and differ only in the number in their names. The first one has the metadata.
Metadata read_parts(const std::string& path, Header& given, int64_t parts, Model& model) {
    const int64_t given_part = given.metadata().integer("split.no").value_or(0);
    if (parts > int64_t{kMaxFiles} || given_part < 0 || given_part >= parts) {
        given.refuse("is damaged: it has split.no {} and split.count {}, whose limit is {}", given_part, parts,
                     kMaxFiles);
    }
    const std::string suffix = part_suffix(given_part, parts);
    if (!path.ends_with(suffix)) {
        given.refuse("is part {} of {}, so its name must end in {} for the others to be found", given_part + 1, parts,
                     suffix);
    }
    Metadata first;
    for (int64_t part = 0; part < parts; ++part) {
        std::optional<Header> other;
        if (part != given_part) {
            try {
                other.emplace(
                    model.files.emplace_back(path.substr(0, path.size() - suffix.size()) + part_suffix(part, parts)));
            } catch (const Error& error) {
                fail(error.status(), "part {} of {} of a split model: {}", part + 1, parts, error.what());
            }
        }
        Header& header = other ? *other : given;
        if (header.metadata().integer("split.no").value_or(0) != part ||
            header.metadata().integer("split.count") != parts) {
            header.refuse("is not part {} of {}, by its own header", part + 1, parts);
        }
        if (part == 0) first = header.metadata();
        header.move_tensors_to(model);
    }
    const int64_t expected = first.integer("split.tensors.count").value_or(std::ssize(model.tensors));
    if (expected != std::ssize(model.tensors)) {
        given.refuse("belongs to a split model of {} tensors, but the parts hold {}", expected, model.tensors.size());
    }
    return first;
}

// The header has been checked, so the value lies within `bytes`.
Keys::Value decode_value(uint32_t type, std::string_view bytes) {
    const auto number = [&]<class T>(T /*kind*/) { return static_cast<double>(load<T>(bytes)); };
    // clang-format off
    switch (type) {
        case kString: return bytes.substr(sizeof(uint64_t), load<uint64_t>(bytes));
        case kArray: return Keys::List{load<int64_t>(bytes.substr(sizeof(uint32_t)))};
        case kI8: return number(int8_t{});
        case kU16: return number(uint16_t{});
        case kI16: return number(int16_t{});
        case kU32: return number(uint32_t{});
        case kI32: return number(int32_t{});
        case kU64: return number(uint64_t{});
        case kI64: return number(int64_t{});
        case kF32: return number(float{});
        case kF64: return number(double{});
        default: return number(uint8_t{});
    }
    // clang-format on
}

}  // namespace

std::optional<Keys::Value> Metadata::find(std::string_view key) const {
    const auto found = values_.find(key);
    if (found == values_.end()) return {};
    return decode_value(found->second.type, found->second.bytes);
}

std::vector<Keys::Value> Metadata::elements(std::string_view key, int64_t count) const {
    std::string_view bytes = values_.at(key).bytes;
    const auto type = load<uint32_t>(bytes);
    bytes.remove_prefix(sizeof(uint32_t) + sizeof(uint64_t));
    // Nothing reads an array within an array, so those stay empty.
    std::vector<Value> all(count, List{});
    for (int64_t index = 0; type != kArray && index < count; ++index) {
        all[index] = decode_value(type, bytes);
        bytes.remove_prefix(type == kString ? sizeof(uint64_t) + load<uint64_t>(bytes) : kValueBytes[type]);
    }
    return all;
}

std::string_view Metadata::first_starting_with(std::string_view start) const {
    const auto found = values_.lower_bound(start);
    return found != values_.end() && found->first.starts_with(start) ? found->first : "";
}

void read(const std::string& path, Model& model) {
    Header given(model.files.emplace_back(path));
    const int64_t parts = given.metadata().integer("split.count").value_or(1);
    if (parts <= 1) given.move_tensors_to(model);
    auto keys = std::make_unique<const Metadata>(parts <= 1 ? given.metadata() : read_parts(path, given, parts, model));
    const Metadata& metadata = *keys;
    model.keys = std::move(keys);
    model.format = "gguf";
    model.architecture = metadata.text("general.architecture").value_or("").substr(0, kMaxNameBytes);
    model.name = metadata.text("general.name").value_or("").substr(0, kMaxNameBytes);
    if (const std::string_view key = metadata.first_starting_with("prism.hadamard."); !key.empty())
        model.refuse_weights(fmt::format("key {:?} says that its weights are stored rotated", key));
    find_layers(metadata, model);
}

}  // namespace moeblas::impl::gguf
