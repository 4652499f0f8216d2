#include "timing.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>

#include "text.hpp"

namespace moeblas::cli {
namespace {

constexpr int64_t kGpuRotationBytes = int64_t{1} << 30;
constexpr int64_t kCpuRotationBytes = int64_t{768} << 20;
// A chain is replayed as it is, so it must itself read several times what a GPU's cache holds.
constexpr double kChainBytes = 256e6;
// Only toy shapes reach these.
constexpr int64_t kMostCopies = 2048;
constexpr int64_t kLongestChain = 512;

constexpr int64_t kProbes = 3;
// The experts' share of a layer's output. They are quadratic in their input, so a large one would run away.
constexpr double kExpertOutputSize = 0.125;

int64_t chain_length(int64_t tokens) { return tokens <= 16 ? 32 : tokens <= 512 ? 8 : 2; }

int32_t runs_in(double seconds, double each) { return static_cast<int32_t>(std::clamp(seconds / each, 5.0, 2000.0)); }

uint16_t cut_to_bf16(float value) { return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16); }

// Normal values that bf16 holds exactly.
std::vector<float> input_values(int64_t count, Random& random) {
    std::vector<float> values = normal_values(count, random);
    for (float& value : values) value = std::bit_cast<float>(uint32_t{cut_to_bf16(value)} << 16);
    return values;
}

template <class T>
double root_mean_square(const std::vector<T>& values) {
    return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size());
}

}  // namespace

Timer::Timer(const Target& target, const Operation& operation, int64_t max_tokens)
    : target_(target),
      operation_(operation),
      max_tokens_(max_tokens),
      input_rows_(operation.routes() ? std::max<int64_t>(2 * max_tokens, 2 * kLongestChain) : max_tokens),
      element_(target.is_cpu() ? MOEBLAS_F32 : MOEBLAS_BF16),
      element_bytes_(describe_type(element_).block_bytes) {
    for (const moeblas_tensor* tensor : operation.tensors()) {
        expert_bytes_ += matrix_bytes(*tensor);
        expert_values_ += tensor->rows * tensor->columns;
    }
    for (const moeblas_tensor* tensor : operation.dense_tensors()) {
        dense_bytes_ += matrix_bytes(*tensor);
        dense_values_ += tensor->rows * tensor->columns;
    }

    // The reference is slow, so it sees a few tokens once, and each batch that is checked has them planted in it.
    show_progress("computing the reference");
    probes_ = draw(std::min(kProbes, max_tokens), false);
    if (operation.routes()) probes_ = {probes_.tokens};
    probes_.x = input_values(probes_.tokens * operation.inputs(), random_);
    probe_results_ = operation.reference(probes_).y;
    const double size = root_mean_square(probe_results_);
    if (!(size > 0 && std::isfinite(size))) fail("these weights give outputs of size {}, which cannot be timed", size);
    routing_weight_ = static_cast<float>(kExpertOutputSize / size);

    const int64_t copy_bytes = dense_bytes_ + expert_bytes_ * operation.experts();
    const int64_t rotation_bytes = target.is_cpu() ? kCpuRotationBytes : kGpuRotationBytes;
    wanted_copies_ = (rotation_bytes + copy_bytes - 1) / copy_bytes;
    load_copies(1);

    const int64_t input_bytes = input_rows_ * operation.inputs() * element_bytes_;
    const int64_t output_bytes = max_tokens * operation.outputs() * element_bytes_;
    const int64_t workspace_bytes = copies_[0]->workspace(max_tokens);
    target.require_room(
        fmt::format("the weights and the buffers for {} tokens", max_tokens),
        copy_bytes * std::min(wanted_copies_, kMostCopies) + input_bytes + 2 * output_bytes + workspace_bytes);
    workspace_ = Buffer(target.device, workspace_bytes);
    for (Buffer& output : outputs_) output = Buffer(target.device, output_bytes);
    input_ = Buffer(target.device, input_bytes);
    fill_input();
}

// Rows repeat, which saves drawing millions of values. Only a router could tell, so each repeat starts one value later.
void Timer::fill_input() {
    constexpr int64_t kDistinctRows = 127;
    std::vector<float> rows = input_values(std::min(input_rows_, kDistinctRows) * operation_.inputs(), random_);
    for (int64_t row = 0; row < input_rows_; row += kDistinctRows) {
        write_input(row, std::span(rows).first(std::min(kDistinctRows, input_rows_ - row) * operation_.inputs()));
        std::rotate(rows.begin(), rows.begin() + 1, rows.end());
    }
}

// The copies of a layer have one router, so each layer needs other rows to choose other experts.
moeblas_view Timer::input(int64_t tokens, int64_t layer) const {
    const int64_t first = operation_.routes() ? layer % (input_rows_ / tokens) * tokens : 0;
    return input_.view(element_, 0, first * operation_.inputs() * element_bytes_);
}

Batch Timer::draw(int64_t tokens, bool skewed) {
    Batch batch{.tokens = tokens};
    draw_routing(batch, operation_.experts(), operation_.top_k(), skewed, routing_weight_, random_);
    return batch;
}

Timer::Routings Timer::draw_layers(int64_t tokens, bool skewed, int64_t layers) {
    Batch all;
    for (int64_t layer = 0; layer < layers; ++layer) {
        const Batch batch = draw(tokens, skewed);
        all.ids.insert(all.ids.end(), batch.ids.begin(), batch.ids.end());
        all.routing_weights.insert(all.routing_weights.end(), batch.routing_weights.begin(),
                                   batch.routing_weights.end());
    }
    return {tokens, layers, Buffer(target_.device, all.ids), Buffer(target_.device, all.routing_weights)};
}

double Timer::touched_bytes(const Routings& routings) const {
    const std::vector<int32_t> ids = routings.ids.read<int32_t>();
    const int64_t pairs = routings.tokens * operation_.top_k();
    int64_t touched = 0;
    for (int64_t layer = 0; layer < routings.layers; ++layer) {
        std::vector<bool> used(operation_.experts());
        for (const int32_t id : std::span(ids).subspan(layer * pairs, pairs)) used[id] = true;
        touched += std::count(used.begin(), used.end(), true);
    }
    return static_cast<double>(touched * expert_bytes_ + routings.layers * dense_bytes_) /
           static_cast<double>(routings.layers);
}

void Timer::load_copies(int64_t count) {
    count = std::min({count, wanted_copies_, kMostCopies});
    while (std::ssize(copies_) < count) {
        show_progress(fmt::format("packing copy {} of the weights", copies_.size() + 1));
        const Operation sized = operation_.scaled(operation_.routes() ? routing_weight_ : 1);
        copies_.push_back(sized.load(target_, max_tokens_, /*own_memory=*/true));
    }
}

void Timer::write_input(int64_t row, std::span<const float> values) const {
    const int64_t offset = row * operation_.inputs() * element_bytes_;
    if (element_ == MOEBLAS_F32) return input_.write(values, offset);
    std::vector<uint16_t> narrow(values.size());
    std::transform(values.begin(), values.end(), narrow.begin(), cut_to_bf16);
    input_.write(narrow, offset);
}

std::vector<float> Timer::read_rows(const Buffer& from, int64_t first, int64_t count) const {
    const int64_t row_bytes = operation_.outputs() * element_bytes_;
    std::vector<std::byte> bytes(count * row_bytes);
    from.read(bytes, first * row_bytes);
    return reference::dequantize(
        {.type = element_, .rows = count, .columns = operation_.outputs(), .data = bytes.data()});
}

moeblas_layer_args Timer::arguments(const Routings& routings, int64_t layer) const {
    const int64_t offset = layer * routings.tokens * operation_.top_k() * int64_t{sizeof(int32_t)};
    const moeblas_view ids = routings.ids.view(MOEBLAS_I32, 0, offset);
    moeblas_layer_args args{
        .tokens = routings.tokens, .x = input(routings.tokens, layer), .y = outputs_[0].view(element_)};
    if (operation_.routes()) {
        args.chosen_ids = ids;
    } else {
        args.ids = ids;
        args.routing_weights = routings.weights.view(MOEBLAS_F32, 0, offset);
    }
    return args;
}

double Timer::check_probes(int64_t tokens, bool skewed) {
    const int64_t count = std::min(probes_.tokens, tokens);
    const auto row_of = [&](int64_t probe) { return count == 1 ? 0 : probe * (tokens - 1) / (count - 1); };
    const Routings routings = draw_layers(tokens, skewed, 1);
    const int64_t top_k = operation_.top_k();
    for (int64_t probe = 0; probe < count; ++probe) {
        const int64_t offset = row_of(probe) * top_k * int64_t{sizeof(int32_t)};
        write_input(row_of(probe), std::span(probes_.x).subspan(probe * operation_.inputs(), operation_.inputs()));
        if (operation_.routes()) continue;
        routings.ids.write(std::span(probes_.ids).subspan(probe * top_k, top_k), offset);
        routings.weights.write(std::span(probes_.routing_weights).subspan(probe * top_k, top_k), offset);
    }
    // A row that the kernel skips must not keep the right answer from the check before.
    const std::vector<std::byte> not_numbers(operation_.outputs() * element_bytes_, std::byte{0xff});
    for (int64_t probe = 0; probe < count; ++probe)
        outputs_[0].write(not_numbers, row_of(probe) * std::ssize(not_numbers));
    copies_[0]->run(arguments(routings, 0), workspace_, nullptr);

    std::vector<float> results;
    for (int64_t probe = 0; probe < count; ++probe) {
        const std::vector<float> row = read_rows(outputs_[0], row_of(probe), 1);
        results.insert(results.end(), row.begin(), row.end());
    }
    if (operation_.routes()) {
        for (float& result : results) result /= routing_weight_;
    }
    const double error = relative_error(results, std::span(probe_results_).first(results.size()));
    // The bars are for 16 tokens or more, and before the output is rounded.
    const double allowed = 2 * operation_.error_bar(target_.precision) + (element_ == MOEBLAS_BF16 ? 0x1p-8 : 0);
    if (!(error <= allowed)) {
        fail("wrong results at {} tokens: the error against the reference is {:.2e}, and {:.2e} is allowed", tokens,
             error, allowed);
    }
    return error;
}

std::vector<double> Timer::time_chain(const Routings& routings, int32_t runs) {
    load_copies(routings.layers);
    std::vector<double> seconds = target_.device.measure_time(runs, [&](moeblas_stream stream) {
        for (int64_t layer = 0; layer < routings.layers; ++layer) {
            moeblas_layer_args args = arguments(routings, layer);
            args.y = outputs_[layer % 2].view(element_);
            if (operation_.is_layer()) {
                args.addend = input(routings.tokens, layer + 1);
                if (layer > 0) args.x = outputs_[(layer - 1) % 2].view(element_);
            }
            copies_[layer % copies_.size()]->run(args, workspace_, stream);
        }
    });
    for (double& time : seconds) time /= static_cast<double>(routings.layers);
    return seconds;
}

// The first routing is for the warm-up.
std::vector<double> Timer::time_singly(const Routings& routings) {
    load_copies(wanted_copies_);
    int64_t layer = 0;
    return target_.device.measure_time(static_cast<int32_t>(routings.layers - 1), [&](moeblas_stream stream) {
        copies_[++next_copy_ % copies_.size()]->run(arguments(routings, layer++ % routings.layers), workspace_, stream);
    });
}

// Zeros, infinities and NaNs draw less power than real values, and run faster.
bool Timer::chain_kept_unit_size(const Routings& routings) const {
    const Buffer& last = outputs_[(routings.layers - 1) % 2];
    const double size = root_mean_square(read_rows(last, 0, std::min<int64_t>(routings.tokens, 256)));
    return size > 0.5 && size < 2;
}

std::vector<double> Timer::measure_on_cpu(int64_t tokens, bool skewed, double seconds, Timing& timing) {
    const int32_t runs = runs_in(seconds, time_singly(draw_layers(tokens, skewed, 2))[0]);
    const Routings routings = draw_layers(tokens, skewed, runs + 1);
    timing.chain = 1;
    timing.cold = wanted_copies_ <= kMostCopies;
    std::vector<double> times = time_singly(routings);
    timing.bytes = touched_bytes(routings);
    return times;
}

std::vector<double> Timer::measure_on_gpu(int64_t tokens, bool skewed, double seconds, Timing& timing) {
    // A trained layer may have a few experts far louder than those that the probes met.
    for (int attempt = 0; attempt < 4; ++attempt) {
        Routings routings = draw_layers(tokens, skewed, chain_length(tokens));
        const auto cold_length = static_cast<int64_t>(std::ceil(kChainBytes / touched_bytes(routings)));
        if (cold_length > routings.layers) routings = draw_layers(tokens, skewed, std::min(cold_length, kLongestChain));
        timing.chain = static_cast<int32_t>(routings.layers);
        timing.cold = cold_length <= kLongestChain;
        const int32_t runs = runs_in(seconds, time_chain(routings, 1)[0] * timing.chain);
        if (!chain_kept_unit_size(routings)) {
            routing_weight_ /= 8;
            if (operation_.routes()) copies_.clear();
            continue;
        }
        timing.bytes = touched_bytes(routings);
        // Large batches run into the power limit, and would slow whatever is timed next.
        const std::chrono::milliseconds pause(tokens > 256 ? 100 : 0);
        std::this_thread::sleep_for(pause);
        std::vector<double> times = time_chain(routings, runs);
        std::this_thread::sleep_for(2 * pause);
        return times;
    }
    fail("at {} tokens, values do not stay near unit size along a chain of layers", tokens);
}

Timing Timer::measure(int64_t tokens, bool skewed, double seconds) {
    Timing timing{
        .operations = 2.0 * static_cast<double>(tokens * (operation_.top_k() * expert_values_ + dense_values_)),
        .error = check_probes(tokens, skewed),
        .kernels = copies_[0]->kernels()};
    std::vector<double> times = target_.is_cpu() ? measure_on_cpu(tokens, skewed, seconds, timing)
                                                 : measure_on_gpu(tokens, skewed, seconds, timing);
    std::sort(times.begin(), times.end());
    timing.runs = static_cast<int32_t>(times.size());
    timing.median_seconds = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
    timing.least_seconds = times[0];
    return timing;
}

}  // namespace moeblas::cli
