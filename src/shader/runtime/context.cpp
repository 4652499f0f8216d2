#include "shader/runtime/context.hpp"

#include <algorithm>
#include <bit>

#include "os/parallel.hpp"
#include "shader/pack/records.hpp"
#include "shader/runtime/cache.hpp"

namespace moeblas::impl::shader {

Constants group_constants(uint32_t threads, uint32_t quads, uint32_t pairs, uint32_t words) {
    return {threads, std::max(quads, 1U), std::max(pairs, 1U), std::max(words, 1U)};
}

uint32_t group_size(const Capabilities& device, uint32_t wanted) {
    constexpr uint32_t kFewestThreads = 64;
    return std::min(wanted, std::max(std::bit_floor(device.most_threads), kFewestThreads));
}

// With room for a compiler to align each array.
uint32_t shared_bytes(const Constants& constants) {
    return 16 * constants[kQuadCount] + 8 * constants[kPairCount] + 4 * constants[kWordCount] + 64;
}

void set_layout(Constants& constants, const Layout& layout) {
    // kernels/gemm/dequantize.inc has these numbers.
    static_assert(static_cast<int>(Codes::kGrid) == 3 && static_cast<int>(Codes::kF32) == 7 &&
                  static_cast<int>(Scales::kTwoLevel) == 5 && static_cast<int>(Offsets::kZeroPoint) == 2 &&
                  static_cast<int>(Steps::kOdd) == 3 && Grid::kShiftByCode == 3);
    const Records records(layout);
    constants[kCodes] = static_cast<uint32_t>(layout.codes);
    constants[kBits] = layout.bits;
    constants[kBias] = layout.bias;
    constants[kScales] = static_cast<uint32_t>(layout.scales);
    constants[kGroup] = layout.group;
    constants[kOffsets] = static_cast<uint32_t>(layout.offsets);
    constants[kSteps] = static_cast<uint32_t>(layout.steps);
    constants[kSigns] = layout.grid.signs;
    constants[kGridWidth] = layout.grid.width;
    constants[kFractionBits] = layout.grid.fraction_bits;
    constants[kSignBits] = records.sign_bits;
    constants[kScaleBits] = records.scale_bits;
    constants[kOffsetBits] = records.offset_bits;
    constants[kSignsAt] = records.signs_at;
    constants[kScalesAt] = records.scales_at;
    constants[kOffsetsAt] = records.offsets_at;
    constants[kRecordBits] = records.record_bits;
    constants[kHeadBits] = records.head_bits;
    constants[kPeriod] = records.period;
}

void set_fragment(Constants& constants, const Fragment& fragment) {
    constants[kLanes] = fragment.lanes;
    constants[kFragmentN] = fragment.n;
    constants[kFragmentM] = fragment.m;
    constants[kFragmentK] = fragment.k;
    constants[kElementChannels] = fragment.element_channels;
    constants[kElementTokens] = fragment.element_tokens;
    constants[kLaneChannels] = fragment.lane_channels;
    constants[kLaneTokens] = fragment.lane_tokens;
    constants[kFusesExactly] = fragment.fuses_exactly ? 1 : 0;
}

Context::Context(std::unique_ptr<Driver> driver, int threads)
    : driver_(std::move(driver)),
      threads_(threads),
      largest_piece_(limit_from("MOEBLAS_GPU_PIECE_BYTES", capabilities().largest_image != 0
                                                               ? capabilities().largest_image
                                                               : capabilities().largest_allocation)) {}

const Kernel& Context::fitted_kernel(const std::function<Program(const Capabilities&)>& fit) {
    Capabilities device = capabilities();
    for (Program program = fit(device);; program = fit(device)) {
        const uint32_t threads = program.constants[kThreads];
        if (shared_bytes(program.constants) > device.shared_bytes || threads > device.most_threads) {
            fail(MOEBLAS_UNSUPPORTED,
                 "the {} kernel needs {} threads and {} bytes of shared memory, but {} has {} and {}", program.source,
                 threads, shared_bytes(program.constants), device.name, device.most_threads, device.shared_bytes);
        }
        const Kernel& kernel = compiled(std::move(program));
        if (kernel.most_threads() >= threads) return kernel;
        device.most_threads = kernel.most_threads();
    }
}

const Kernel& Context::kernel(Program program) {
    return fitted_kernel([&](const Capabilities& device) {
        program.constants[kThreads] = group_size(device, program.constants[kThreads]);
        return program;
    });
}

const Kernel& Context::compiled(Program program) {
    const Capabilities& device = capabilities();
    program.constants[kKeepsF16Subnormals] = device.keeps_f16_subnormals ? 1 : 0;
    uint64_t key =
        fingerprint(program.source, fingerprint(device.identity) + static_cast<uint64_t>(program.arithmetic));
    key = fingerprint({reinterpret_cast<const char*>(program.constants.data()), sizeof(Constants)}, key);
    std::unique_lock all(mutex_);
    Entry& entry = kernels_[key];
    all.unlock();

    const std::scoped_lock one(entry.mutex);
    if (entry.kernel) return *entry.kernel;
    key = fingerprint(driver_->code(program), key);
    const std::string cached = load_cached(key);
    std::string binary = cached;
    entry.kernel = driver_->compile(program, binary);
    if (binary != cached) store_cached(key, binary);
    return *entry.kernel;
}

void Context::side_by_side(size_t count, const std::function<void(size_t)>& compile) const {
    for_each_index(static_cast<int64_t>(count), std::min(threads_, static_cast<int>(count)), compile);
}

Address Context::table(const Layout& layout) {
    const std::scoped_lock lock(mutex_);
    const size_t index = layout_index(layout);
    if (!tables_.contains(index)) {
        const std::vector<uint32_t> words = decoder_table(layout);
        if (words.empty()) return {};
        Memory memory = allocate(4 * std::ssize(words));
        driver_->write({memory.get()}, words.data(), 4 * std::ssize(words));
        tables_.emplace(index, std::move(memory));
    }
    return {tables_.at(index).get()};
}

}  // namespace moeblas::impl::shader
