#include "checkpoint/safetensors/reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <set>

#include "checkpoint/limits.hpp"
#include "checkpoint/safetensors/json.hpp"
#include "checkpoint/safetensors/linear.hpp"
#include "checkpoint/wrong_file.hpp"

namespace moeblas::impl::safetensors {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexName = "model.safetensors.index.json";

struct ElementType {
    std::string_view name;
    uint64_t bits;
    moeblas_type type = kNoType;
};
constexpr auto kElementTypes = std::to_array<ElementType>({
    {"f32", 32, MOEBLAS_F32},
    {"f16", 16, MOEBLAS_F16},
    {"bf16", 16, MOEBLAS_BF16},
    {"f64", 64},
    {"f8_e4m3", 8},
    {"f8_e5m2", 8},
    {"f8_e8m0", 8},
    {"f4", 4},
    {"bool", 8},
    {"u8", 8},
    {"i8", 8},
    {"u16", 16},
    {"i16", 16},
    {"u32", 32},
    {"i32", 32},
    {"u64", 64},
    {"i64", 64},
});

void require_short(const std::string& path, std::string_view name) {
    if (name.size() > kMaxNameBytes)
        refuse_file(path, "is damaged: it has a name of {} bytes, and the limit is {}", name.size(), kMaxNameBytes);
}

// A tensor as a shard's header has it.
struct Entry {
    FileTensor tensor;
    bool has_shape = false;
    std::vector<int64_t> offsets{};

    uint64_t begin() const { return offsets[0]; }
    uint64_t end() const { return offsets[1]; }
};

[[noreturn]] void refuse_numbers(const std::string& path, const Entry& entry, bool of_shape) {
    refuse_file(path, "is damaged: the {} of tensor {:?} must be {} whole numbers below 2^48",
                of_shape ? "shape" : "data_offsets", entry.tensor.name,
                of_shape ? fmt::format("up to {}", kMaxAxes) : "2");
}

// `keys` start inside the entry.
void read_field(const std::string& path, JsonKeys keys, const JsonValue& value, Entry& entry) {
    if (keys[0] == "dtype" && keys.size() == 1) {
        entry.tensor.type_name.clear();
        for (const unsigned char letter : text_of(value).substr(0, 32))
            entry.tensor.type_name += std::isalnum(letter) != 0 ? static_cast<char>(std::tolower(letter)) : '_';
    }
    const bool of_shape = keys[0] == "shape";
    if (!of_shape && keys[0] != "data_offsets") return;
    std::vector<int64_t>& numbers = of_shape ? entry.tensor.shape : entry.offsets;
    if (keys.size() == 1 && std::holds_alternative<Keys::List>(value)) {
        entry.has_shape = entry.has_shape || of_shape;
        return numbers.clear();
    }
    const double* number = std::get_if<double>(&value);
    if (keys.size() == 1 || number == nullptr || *number < 0 || *number > kMaxValues ||
        *number != std::floor(*number) || numbers.size() == kMaxAxes)
        refuse_numbers(path, entry, of_shape);
    numbers.push_back(static_cast<int64_t>(*number));
}

// Checks the whole, and finds its type.
void finish_entry(const std::string& path, Entry& entry) {
    FileTensor& tensor = entry.tensor;
    const std::string& name = tensor.name;
    if (tensor.type_name.empty() || name.find('\0') != std::string::npos)
        refuse_file(path, "is damaged: tensor {:?} has no dtype, or a bad name", name);
    if (!entry.has_shape || entry.offsets.size() != 2) refuse_numbers(path, entry, !entry.has_shape);
    if (!is_within_limit(tensor.shape))
        refuse_file(path, "is damaged: tensor {:?} is past the limit of 2^48 values", name);
    const auto* type = std::ranges::find(kElementTypes, tensor.type_name, &ElementType::name);
    const bool known = type != kElementTypes.end();
    if (entry.end() < entry.begin() ||
        (known && TensorView(tensor).size() * type->bits != (entry.end() - entry.begin()) * 8)) {
        refuse_file(path, "is damaged: tensor {:?} is {} [{}], but lies from byte {} to {}", name, tensor.type_name,
                    fmt::join(tensor.shape, ", "), entry.begin(), entry.end());
    }
    if (known) tensor.type = type->type;
}

std::vector<Entry> read_header(const std::string& path, std::string_view text, uint64_t tensors_before) {
    std::vector<Entry> entries;
    read_json(path, text, [&](JsonKeys keys, const JsonValue& value) {
        if (keys[0] == "__metadata__") return;
        if (keys.size() > 1) return read_field(path, keys.subspan(1), value, entries.back());
        require_short(path, keys[0]);
        if (!entries.empty()) finish_entry(path, entries.back());
        if (tensors_before + entries.size() == kMaxTensors)
            refuse_file(path, "takes the model past the limit of {} tensors", kMaxTensors);
        entries.push_back({{.name = keys[0]}});
    });
    if (!entries.empty()) finish_entry(path, entries.back());
    return entries;
}

// The header's size in 8 bytes, the header, then the tensors without gaps.
bool starts_like_shard(std::string_view bytes) {
    return bytes.size() > 8 && bytes[8] == '{' && !bytes.starts_with("GGUF");
}

// By tensor, its shard's name.
using Index = std::map<std::string, std::string, std::less<>>;

// A model that is derived from another may reuse its shards, which then still hold what has been replaced or removed.
// An index may also lack tensors that were added later. So one that it lacks counts if it lies with its closest kin.
class Leftovers {
public:
    Leftovers(const Index& index, std::string_view shard, const std::vector<Entry>& entries) : index_(index) {
        for (const Entry& entry : entries) {
            const auto found = index.find(entry.tensor.name);
            if (found != index.end() && found->second == shard) own_.push_back(found->first);
        }
        std::ranges::sort(own_);
    }

    bool contains(std::string_view name) const {
        if (std::ranges::binary_search(own_, name)) return false;
        if (index_.contains(name)) return true;
        for (size_t dot = name.rfind('.'); dot != std::string_view::npos && dot > 0; dot = name.rfind('.', dot - 1)) {
            const std::string_view module = name.substr(0, dot + 1);
            const auto kin = index_.lower_bound(module);
            if (kin == index_.end() || !kin->first.starts_with(module)) continue;
            const auto near = std::ranges::lower_bound(own_, module);
            return near == own_.end() || !near->starts_with(module);
        }
        return false;
    }

private:
    const Index& index_;
    std::vector<std::string_view> own_;
};

void read_shard(const fs::path& folder, const std::string& shard, const Index& index, Model& model) {
    const std::string path = folder / shard;
    const std::string_view bytes = model.files.emplace_back(path).bytes();
    if (!starts_like_shard(bytes)) refuse_file(path, "is not a safetensors file: {}", describe_stranger(bytes));
    uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, bytes.data(), sizeof(header_bytes));
    if (header_bytes > bytes.size() - 8) {
        refuse_file(path,
                    "is truncated: its safetensors header needs {} bytes, and it has {} (was the download cut off?)",
                    header_bytes, bytes.size());
    }
    const std::string_view data = bytes.substr(8 + header_bytes);
    std::vector<Entry> entries = read_header(path, bytes.substr(8, header_bytes), model.tensors.size());
    std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin(), entry.end()); });
    if (!entries.empty() && entries.back().end() > data.size()) {
        refuse_file(path, "is truncated: its tensors need {} bytes, and it has {} (was the download cut off?)",
                    8 + header_bytes + entries.back().end(), bytes.size());
    }
    const Leftovers leftovers(index, shard, entries);
    for (uint64_t end = 0; Entry & entry : entries) {
        const std::string name = entry.tensor.name;
        if (entry.begin() != end || entry.end() > data.size())
            refuse_file(path, "is damaged: tensor {:?} lies from byte {} to {}, and the one before it ends at {}", name,
                        entry.begin(), entry.end(), end);
        end = entry.end();
        if (leftovers.contains(name)) continue;
        entry.tensor.bytes = data.substr(entry.begin(), entry.end() - entry.begin());
        if (!model.add(std::move(entry.tensor)))
            refuse_file(path, "has tensor {:?} twice, or another shard has it too", name);
    }
}

// A name is checked as written: a model cache's shards are links to files elsewhere.
bool stays_in_folder(std::string_view name) {
    const fs::path path(name);
    return !name.empty() && name.size() <= kMaxNameBytes && name.find('\0') == std::string::npos &&
           !path.is_absolute() && std::find(path.begin(), path.end(), "..") == path.end();
}

Index read_index(const fs::path& path) {
    Index shards;
    read_json(path, MappedFile(path).bytes(), [&](JsonKeys keys, const JsonValue& value) {
        if (keys.size() != 2 || keys[0] != "weight_map") return;
        require_short(path, keys[1]);
        require_short(path, text_of(value));
        if (!stays_in_folder(text_of(value))) {
            refuse_file(path, "puts tensor {:?} in {:?}, which is not a file inside the model's folder", keys[1],
                        text_of(value));
        }
        shards[keys[1]] = fs::path(text_of(value)).lexically_normal();
        if (shards.size() > kMaxTensors) refuse_file(path, "is past the limit of {} tensors", kMaxTensors);
    });
    if (shards.empty()) refuse_file(path, "is damaged: it has no weight_map");
    return shards;
}

// For STEM-00002-of-00005.safetensors, adds the names from 00001 to 00005.
void add_series(const std::string& name, std::set<std::string>& shards) {
    const size_t of = name.rfind("-of-");
    if (of == std::string::npos || of == 0) return;
    const size_t start = name.find_last_not_of("0123456789", of - 1) + 1;
    uint64_t count = 0;
    std::from_chars(&name[of + 4], &name[name.size()], count);
    // A number that starts with 0 is padded, and so is one of five digits.
    const size_t width = name[start] == '0' || of - start >= 5 ? of - start : 1;
    for (uint64_t number = 1; start < of && number <= count && shards.size() <= kMaxFiles; ++number)
        shards.insert(fmt::format("{}{:0{}}{}", name.substr(0, start), number, width, name.substr(of)));
}

std::set<std::string> list_shards(const fs::path& folder) {
    std::set<std::string> shards;
    std::string hint;
    std::error_code error;
    for (fs::directory_iterator file(folder, error); !error && file != fs::directory_iterator();
         file.increment(error)) {
        const fs::path name = file->path().filename();
        if (name.extension() == ".safetensors" && !name.native().starts_with('.') && shards.insert(name).second)
            add_series(name, shards);
        if (name.extension() == ".gguf")
            hint = fmt::format(": for a GGUF model, name the file, such as {:?}", name.native());
    }
    if (error) refuse_file(folder, "cannot be listed: {}", error.message());
    if (shards.empty()) refuse_file(folder, "is a directory with no safetensors files{}", hint);
    return shards;
}

// The shard or index that transformers would start from, or "". Saving over an older model leaves that one's index or
// single file behind, so the order matters.
std::string main_file(const fs::path& folder, const Config& config) {
    if (const std::optional<std::string_view> named = config.text("transformers_weights")) {
        if (!stays_in_folder(*named))
            refuse_file(folder, "has the transformers_weights {:?}, which is not a file inside the model's folder",
                        named->substr(0, kMaxNameBytes));
        return std::string(*named);
    }
    if (is_there(folder / "model.safetensors")) return "model.safetensors";
    return is_there(folder / kIndexName) ? kIndexName : "";
}

void find_transforms(const fs::path& folder, const Config& config, Model& model) {
    if (is_there(folder / "hadamard_packing.json"))
        model.refuse_weights("hadamard_packing.json says that its weights are stored rotated");
    if (is_there(folder / "adapter_config.json"))
        model.refuse_weights("folder has a PEFT adapter (adapter_config.json), which belongs in a folder of its own");
    for (const std::string_view key : config.under(quantization_prefix(config))) {
        const auto has = [&](const char* word) { return key.find(word) != std::string_view::npos; };
        const Keys::Value value = *config.find(key);
        const bool off = std::holds_alternative<double>(value) && std::get<double>(value) == 0;
        if (!off && (has(".transform_config.") || has("hadamard") || has("rotation") || has("spinquant")))
            return model.refuse_weights(fmt::format("key {:?} says that it rotates weights or activations", key));
    }
}

}  // namespace

bool recognizes(const std::string& path) {
    std::error_code error;
    return fs::is_directory(path, error) || path.ends_with(".safetensors") || path.ends_with(".json") ||
           starts_like_shard(MappedFile(path).bytes());
}

std::string folder_of(const std::string& path) {
    std::error_code error;
    return fs::is_directory(path, error) ? fs::path(path) : fs::absolute(path).parent_path();
}

void read(const std::string& path, Model& model) {
    std::error_code error;
    const bool is_folder = fs::is_directory(path, error);
    if (!is_folder) MappedFile{path};  // so that a mistyped name does not open its neighbours
    const fs::path folder = folder_of(path);
    auto keys = std::make_unique<const Config>(folder);
    const Config& config = *keys;
    model.keys = std::move(keys);
    model.side_files = config.files();

    const bool names_weights = !is_folder && (path.ends_with(".index.json") || !path.ends_with(".json"));
    const std::string first = names_weights ? fs::path(path).filename().string() : main_file(folder, config);
    const bool is_index = first.ends_with(".json");
    const fs::path index_path = folder / (is_index ? first : kIndexName);
    Index index;
    if (is_index || (names_weights && is_there(index_path))) index = read_index(index_path);
    if (is_there(index_path)) model.side_files.push_back(index_path);
    std::set<std::string> shards;
    for (const auto& [tensor, shard] : index) shards.insert(shard);
    if (!is_index && !shards.contains(first)) {
        shards = first.empty() ? list_shards(folder) : std::set{first};
        index.clear();
    }
    if (shards.size() > kMaxFiles) refuse_file(folder, "has {} shards, and the limit is {}", shards.size(), kMaxFiles);
    for (const std::string& shard : shards) read_shard(folder, shard, index, model);
    for (const auto& [tensor, shard] : index) {
        if (model.find(tensor) == nullptr)
            refuse_file(index_path, "puts tensor {:?} in {:?}, which lacks it", tensor, shard);
    }

    model.format = "safetensors";
    model.architecture = config.text("model_type").value_or("").substr(0, kMaxNameBytes);
    find_transforms(folder, config, model);
    find_layers(config, model);
    // Nothing lists the shards of this folder, so only config.json can tell that some are missing.
    const int64_t layers = first.empty() ? config.integer(text_prefix(config) + "num_hidden_layers").value_or(0) : 0;
    for (int64_t layer = 0; layer < layers; ++layer) {
        if (layer >= std::ssize(model.layers) || model.layers[layer].info.kind == MOEBLAS_LAYER_ABSENT)
            refuse_file(folder, "has no index, and no shard with layer {} of {} (name a shard to open it alone)", layer,
                        layers);
    }
}

}  // namespace moeblas::impl::safetensors
