// `moeblas bench`: what to time. timing.cpp has the method.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "bench_report.hpp"
#include "compat_calls.hpp"
#include "loading.hpp"
#include "shapes.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

constexpr int64_t kMostTokens = 1 << 20;
constexpr int64_t kLargestSide = 1 << 20;

struct Shape {
    std::string name;
    int32_t experts, top_k;  // 0 for a plain product
    int64_t hidden, width;   // K and N of the first product
};

// The numbers between the separators, or none unless all are from 1 to `most`.
std::vector<int64_t> parse_numbers(std::string_view text, char separator, int64_t most) {
    std::vector<int64_t> numbers;
    const char* const end = text.data() + text.size();
    for (const char* at = text.data();; ++at) {
        int64_t number = 0;
        at = std::from_chars(at, end, number).ptr;
        if (number < 1 || number > most || (at != end && *at != separator)) return {};
        numbers.push_back(number);
        if (at == end) return numbers;
    }
}

std::vector<int64_t> parse_tokens(const std::vector<std::string>& items) {
    std::vector<int64_t> counts;
    for (const std::string& item : items) {
        const std::vector<int64_t> ends = parse_numbers(item, '-', kMostTokens);
        if (ends.empty() || ends.size() > 2 || ends.front() > ends.back()) {
            fail("--tokens takes counts from 1 to {} and ranges such as 1-16, not {:?}", kMostTokens, item);
        }
        for (int64_t count = ends.front(); count <= ends.back(); ++count) counts.push_back(count);
    }
    if (counts.empty()) fail("--tokens is empty");
    return counts;
}

Shape parse_shape(const std::string& name) {
    std::string_view text = name;
    std::vector<std::string_view> known;
    for (const auto& [model, sizes] : kNamedShapes) {
        if (name == model) text = sizes;
        known.push_back(model);
    }
    const std::vector<int64_t> sizes = parse_numbers(text, '/', kLargestSide);
    if (sizes.size() == 2) return {name, 0, 0, sizes[1], sizes[0]};
    if (sizes.size() != 4) {
        fail("unknown shape {:?}: expected {}, or sizes from 1 to {} as E/R/H/I or N/K", name, fmt::join(known, ", "),
             kLargestSide);
    }
    if (sizes[0] > MOEBLAS_MAX_EXPERTS || sizes[1] > std::min<int64_t>(sizes[0], MOEBLAS_MAX_TOP_K)) {
        fail("shape {} needs E of at most {}, and R of at most E and {}", name, +MOEBLAS_MAX_EXPERTS,
             +MOEBLAS_MAX_TOP_K);
    }
    return {name, static_cast<int32_t>(sizes[0]), static_cast<int32_t>(sizes[1]), sizes[2], sizes[3]};
}

std::string misfit(std::string_view what, int64_t columns, const moeblas_type_info& type) {
    return fmt::format("{} has rows of {} values, and {} needs a multiple of {}", what, columns, type.name,
                       type.columns_multiple);
}

void require_fit(std::string_view what, int64_t columns, const moeblas_type_info& type) {
    if (columns % type.columns_multiple != 0) fail("{}", misfit(what, columns, type));
}

// The pairs that exist. In a list, the others are skipped aloud.
std::vector<std::pair<Shape, moeblas_type>> shapes_and_types(const BenchOptions& options) {
    std::vector<std::pair<Shape, moeblas_type>> pairs;
    std::vector<std::string> misfits;
    for (const std::string& shape_name : options.shapes) {
        const Shape shape = parse_shape(shape_name);
        for (const std::string& type_name : options.types) {
            const moeblas_type_info type = type_named(type_name);
            const bool hidden_fits = shape.hidden % type.columns_multiple == 0;
            if (hidden_fits && (shape.experts == 0 || shape.width % type.columns_multiple == 0)) {
                pairs.emplace_back(shape, type.type);
            } else {
                misfits.push_back(misfit(shape.name, hidden_fits ? shape.width : shape.hidden, type));
            }
        }
    }
    if (pairs.empty()) fail("{}", fmt::join(misfits, "; "));
    for (const std::string& reason : misfits) complain("skipped: " + reason);
    return pairs;
}

// A dense operation goes with each plain product, and any other with each layer.
std::vector<std::pair<Shape, std::string>> shapes_and_operations(const BenchOptions& options) {
    std::vector<std::pair<Shape, std::string>> pairs;
    for (const std::string& name : options.operations) {
        if (std::ranges::count(kCompatNames, name) == 0)
            fail("unknown operation {:?}: expected {}", name, fmt::join(kCompatNames, ", "));
        const bool dense = CompatOperation::is_dense(name);
        const size_t before = pairs.size();
        for (const std::string& shape_name : options.shapes) {
            const Shape shape = parse_shape(shape_name);
            if ((shape.experts == 0) == dense) pairs.emplace_back(shape, name);
        }
        if (pairs.size() == before) fail("{} needs the --shape of {}", name, dense ? "one product" : "a layer");
    }
    return pairs;
}

int32_t first_runnable_layer(const Model& model) {
    const std::vector<int32_t> layers = moe_layers(model);
    const auto found = std::find_if(layers.begin(), layers.end(),
                                    [&](int32_t index) { return model.layer_at(index).obstacle == nullptr; });
    return found != layers.end() ? *found : layers.front();
}

class Bench {
public:
    Bench(const BenchOptions& options, const DeviceOptions& on)
        : options_(options), tokens_(parse_tokens(options.tokens)), target_(on) {}

    void time_file() {
        const Model model(options_.file);
        const int32_t index = options_.layer ? *options_.layer : first_runnable_layer(model);
        const Recipe recipe = load_layer(model, index, options_.quantize, target_.options);
        const moeblas_layer_desc block = recipe.desc();
        if (options_.router && block.router == nullptr) fail("layer {} has no router to time", index);
        const auto routed = sized<moeblas_layer_desc>(
            {.experts = block.experts, .routing = block.routing, .weight_on_input = block.weight_on_input});
        std::filesystem::path path = std::filesystem::absolute(options_.file).lexically_normal();
        if (!path.has_filename()) path = path.parent_path();
        time(fmt::format("{} layer {}", path.filename().string(), index), Operation(options_.router ? block : routed));
    }

    void time_shape(const Shape& shape, moeblas_type type) {
        const int64_t matrices = std::max(1, 3 * shape.experts);
        const moeblas_tensor matrix_shape{.type = type, .rows = shape.width, .columns = shape.hidden};
        target_.require_room("the weights", matrices * matrix_bytes(matrix_shape));
        Random random;
        if (shape.experts == 0) {
            const RandomTensor matrix(type, 1, shape.width, shape.hidden, random);
            return time(shape.name, Operation(*matrix.get()));
        }
        const RandomExperts experts(type, shape.experts, shape.hidden, shape.width, random);
        const auto routing =
            sized<moeblas_route_desc>({.experts = shape.experts, .top_k = shape.top_k, .renormalize = 1});
        auto layer = sized<moeblas_layer_desc>({.experts = experts.get(), .routing = &routing});
        std::optional<RandomTensor> router;
        std::optional<RandomExperts> shared;
        if (options_.router) {
            const moeblas_type_info router_type = type_named(options_.router_type);
            require_fit("the router", shape.hidden, router_type);
            layer.router = router.emplace(router_type.type, 1, shape.experts, shape.hidden, random).get();
        }
        if (options_.shared_width > 0) {
            require_fit("the shared expert", options_.shared_width, describe_type(type));
            target_.require_room(
                "the shared expert",
                3 * matrix_bytes({.type = type, .rows = options_.shared_width, .columns = shape.hidden}));
            layer.shared = shared.emplace(type, 1, shape.hidden, options_.shared_width, random).get();
        }
        time(shape.name, Operation(layer));
    }

    void time_in_place(const Shape& shape, const std::string& name) {
        start(shape.name, name);
        CompatOperation operation(target_, name, {shape.experts, shape.top_k, shape.hidden, shape.width},
                                  int64_t{target_.is_cpu() ? 768 : 1024} << 20);
        add_rows(shape.name, fmt::format("{} on {}", name, operation.types()), shape.experts > 0, operation);
    }

private:
    void time(const std::string& name, const Operation& operation) {
        start(name, operation.types());
        Timer timer(target_, operation, *std::max_element(tokens_.begin(), tokens_.end()));
        add_rows(name, operation.types(), operation.is_layer(), timer);
    }

    void start(const std::string& name, const std::string& types) {
        const auto say = options_.json ? show_progress : announce;
        if (!report_) {
            say("measuring the device's ceilings");
            report_.emplace(target_, options_.json);
        }
        say(fmt::format("preparing {}, {}", name, types));
    }

    template <class AnyTimer>
    void add_rows(const std::string& name, const std::string& types, bool routed, AnyTimer& timer) {
        const double seconds = options_.seconds.value_or(target_.is_cpu() ? 0.5 : 0.03);
        const std::vector<std::string> fixed = {routed ? "router" : "none"};
        for (const std::string& routing : routed && !options_.router ? options_.routings : fixed) {
            for (const int64_t tokens : tokens_) {
                show_progress(fmt::format("timing {} tokens", tokens));
                report_->add({name, types, routing, tokens, timer.measure(tokens, routing == "skewed", seconds)});
            }
        }
    }

    const BenchOptions& options_;
    std::vector<int64_t> tokens_;
    Target target_;
    std::optional<BenchReport> report_;
};

}  // namespace

void bench(const BenchOptions& options, const DeviceOptions& on) {
    Bench bench(options, on);
    if (!options.file.empty()) return bench.time_file();
    if (options.operations.empty()) {
        for (const auto& [shape, type] : shapes_and_types(options)) bench.time_shape(shape, type);
    } else {
        for (const auto& [shape, name] : shapes_and_operations(options)) bench.time_in_place(shape, name);
    }
}

}  // namespace moeblas::cli
