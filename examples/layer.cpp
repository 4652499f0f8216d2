// A whole MoE layer from the caller's own arrays, in C++, checked against the f64 oracle. The first argument names the
// device: cpu (the default) or cuda.
#include <cmath>
#include <cstdio>
#include <moeblas/moeblas.hpp>
#include <random>

namespace {

constexpr int32_t kExperts = 8, kTopK = 2;
constexpr int64_t kHidden = 128, kWidth = 64, kTokens = 16;

std::vector<float> gaussian(int64_t count, double variance) {
    static std::mt19937 random;
    std::normal_distribution<double> normal(0, std::sqrt(variance));
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(normal(random));
    return values;
}

// Quantized weights differ only in `type`, and in what `data` points to.
struct RandomTensor {
    RandomTensor(int64_t experts, int64_t rows, int64_t columns)
        : values(gaussian(experts * rows * columns, 1.0 / static_cast<double>(columns))),
          tensor(moeblas::sized<moeblas_tensor>(
              {.type = MOEBLAS_F32, .experts = experts, .rows = rows, .columns = columns, .data = values.data()})) {}

    std::vector<float> values;
    moeblas_tensor tensor;
};

}  // namespace

int main(int argc, char** argv) try {
    const RandomTensor gate(kExperts, kWidth, kHidden);
    const RandomTensor up(kExperts, kWidth, kHidden);
    const RandomTensor down(kExperts, kHidden, kWidth);
    const RandomTensor router(1, kExperts, kHidden);
    const auto experts = moeblas::sized<moeblas_experts>(
        {.gate = &gate.tensor, .up = &up.tensor, .down = &down.tensor, .activation = MOEBLAS_SILU});
    const auto routing = moeblas::sized<moeblas_route_desc>(
        {.experts = kExperts, .top_k = kTopK, .scoring = MOEBLAS_SOFTMAX, .renormalize = 1});
    const moeblas_layer_desc recipe{.experts = &experts, .routing = &routing, .router = &router.tensor};

    // Once.
    const moeblas::Device device(argc > 1 ? argv[1] : "cpu");
    const moeblas::Layer layer(device, recipe, {.max_tokens = kTokens});
    const moeblas::Buffer workspace(device, layer.workspace(kTokens));

    // For each batch. This one runs in place.
    const std::vector<float> x = gaussian(kTokens * kHidden, 1);
    const moeblas::Buffer states(device, x);
    layer.run({.tokens = kTokens, .x = states.view(MOEBLAS_F32), .y = states.view(MOEBLAS_F32)}, workspace);
    const std::vector<float> y = states.read<float>();

    std::vector<double> exact(y.size());
    moeblas::reference::layer(recipe, {.tokens = kTokens, .x = x.data(), .y = exact.data()});
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < y.size(); ++i) {
        error = std::hypot(error, y[i] - exact[i]);
        norm = std::hypot(norm, exact[i]);
    }
    std::printf("%s\nrelative error %.1e\n", layer.kernels(), error / norm);
    return error / norm < 1.3e-2 ? 0 : 1;
} catch (const moeblas::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
