// `moeblas run` and `moeblas gemm`: from one .npy file to another.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "loading.hpp"
#include "npy.hpp"
#include "operation.hpp"
#include "output_file.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

namespace fs = std::filesystem;

// A checkpoint's folder also holds files that the library does not read, such as the tokenizer.
bool belongs_to(const Model& model, const fs::path& path) {
    std::error_code error;
    const auto is_path = [&](const fs::path& other) { return fs::equivalent(path, other, error); };
    const std::vector<std::string> files = model.files();
    if (std::ranges::any_of(files, is_path)) return true;
    if (std::string_view(model.info().format) == "gguf") return false;
    const fs::directory_iterator neighbours(fs::absolute(files.at(0)).parent_path(), error);
    const std::set<fs::path> kinds = {".bin", ".jinja", ".json", ".md", ".model", ".pt", ".py", ".tiktoken", ".txt"};
    return std::any_of(begin(neighbours), end(neighbours),
                       [&](const fs::path& other) { return kinds.contains(other.extension()) && is_path(other); });
}

// One slip on the command line should not cost a download of many gigabytes.
OutputFile open_output(const std::string& path, const Model& model) {
    std::error_code error;
    if (!fs::is_regular_file(path, error) || fs::is_empty(path, error)) return OutputFile(path);
    std::string start(10, '\0');
    std::ifstream(path).read(start.data(), std::ssize(start));
    // Safetensors starts with its header's size in eight bytes, then the header.
    if (start.starts_with("GGUF") || start.substr(5) == std::string_view("\0\0\0{\"", 5))
        fail("--output {:?} is a model, and will not be overwritten", path);
    if (!start.starts_with(kNpyMagic) && belongs_to(model, path))
        fail("--output {:?} is a file of the model, and will not be overwritten", path);
    return OutputFile(path);
}

// The shape of the tokens, and their values.
struct Input {
    std::vector<int64_t> leading_axes;
    Batch batch;

    std::vector<int64_t> shape(int64_t width) const {
        std::vector<int64_t> axes = leading_axes;
        axes.push_back(width);
        return axes;
    }
};

Input read_input(const std::string& path, const Operation& operation) {
    NpyArray<float> x = read_npy_floats(path);
    if (x.shape.empty() || x.shape.back() != operation.inputs()) {
        fail("{:?} has shape {}, where [..., {}] was expected: the last axis must be {}", path, shape_text(x.shape),
             operation.inputs(), operation.is_layer() ? "the layer's hidden size" : "the width of the tensor's rows");
    }
    x.shape.pop_back();
    const int64_t tokens = std::ssize(x.values) / operation.inputs();
    return {std::move(x.shape), {.tokens = tokens, .x = std::move(x.values)}};
}

template <class T>
std::vector<T> per_slot(NpyArray<T> array, const std::string& path, const Input& input, int64_t top_k) {
    if (array.shape != input.shape(top_k) && array.shape != std::vector{input.batch.tokens, top_k}) {
        fail("{:?} has shape {}, where {} was expected: the layer takes {} experts for each token", path,
             shape_text(array.shape), shape_text(input.shape(top_k)), top_k);
    }
    return std::move(array.values);
}

std::vector<int32_t> read_token_ids(const std::string& path, const Input& input, const Operation& layer) {
    NpyArray<int32_t> array = read_npy_ids(path);
    if (array.shape != input.leading_axes) {
        fail("{:?} has shape {}, where {} was expected: an id for each token", path, shape_text(array.shape),
             shape_text(input.leading_axes));
    }
    for (const int32_t id : array.values) {
        if (id < 0 || id >= layer.vocabulary())
            fail("{:?} has the id {}, and the vocabulary has {} tokens", path, id, layer.vocabulary());
    }
    return std::move(array.values);
}

void compute_into(const OutputFile& output, const Operation& operation, const Target& target, const Input& input,
                  float scale = 1) {
    std::vector<float> y = operation.compute(target, input.batch);
    for (float& value : y) value *= scale;
    output.write({npy_float_header(input.shape(operation.outputs())),
                  {reinterpret_cast<const char*>(y.data()), y.size() * sizeof(float)}});
}

}  // namespace

void run_layer(const RunOptions& options, const DeviceOptions& on) {
    const Model model(options.file);
    // Converting takes a while, so everything else is checked first.
    const Recipe outline = model.load(options.layer, {.outline = 1});
    const Operation layer(outline.desc());
    if (layer.is_hashed() && !options.ids && !options.token_ids)
        fail("layer {} looks its experts up by each token's id: give those with --token-ids", options.layer);
    if (layer.needs_ids() && !layer.is_hashed() && !options.ids)
        fail("layer {} chooses its experts in a way of its own: give them with --ids and --weights", options.layer);
    const Target target(on);
    const OutputFile output = open_output(options.output, model);
    Input input = read_input(options.input, layer);
    if (options.ids) {
        input.batch.ids = per_slot(read_npy_ids(*options.ids), *options.ids, input, layer.top_k());
        input.batch.routing_weights = per_slot(read_npy_floats(options.weights), options.weights, input, layer.top_k());
    }
    if (options.token_ids && layer.is_hashed())
        input.batch.token_ids = read_token_ids(*options.token_ids, input, layer);
    compute_into(output, Operation(load_layer(model, options.layer, options.quantize, on).desc()), target, input);
}

void run_gemm(const GemmOptions& options, const DeviceOptions& on) {
    const Model model(options.file);
    moeblas_tensor matrix = model.tensor(options.tensor);
    const int64_t expert = options.expert.value_or(matrix.experts == 1 ? 0 : -1);
    if (expert < 0 || expert >= matrix.experts) {
        fail("tensor {:?} has shape [{}, {}, {}]: choose a matrix with --expert, from 0 to {}", options.tensor,
             matrix.experts, matrix.rows, matrix.columns, matrix.experts - 1);
    }
    matrix.data = static_cast<const std::byte*>(matrix.data) + expert * matrix_bytes(matrix);
    matrix.experts = 1;
    const Operation product(matrix);
    const Target target(on);
    const OutputFile output = open_output(options.output, model);
    compute_into(output, product, target, read_input(options.input, product),
                 model.matrix(options.tensor, expert).scale);
}

}  // namespace moeblas::cli
