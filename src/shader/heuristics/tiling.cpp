#include "shader/heuristics/tiling.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "shader/pack/records.hpp"

namespace moeblas::impl::shader {
namespace {

// A tile, and each warp's share of it, in channels and tokens; and the blocks of a stage.
struct TileShape {
    uint32_t n, m, warp_n, warp_m, stage_blocks;
};

std::vector<TileShape> default_shapes(const Capabilities& device, Arithmetic arithmetic) {
    // A processor gains little from a choice, and takes long to compile each.
    if (device.is_software && arithmetic == Arithmetic::kFloat) return {{64, 16, 64, 16, 2}};
    if (device.is_software) return {{64, 16, 32, arithmetic == Arithmetic::kMatrix ? 16U : 8U, 2}};
    if (arithmetic == Arithmetic::kFloat) return {{64, 16, 64, 16, 4}, {64, 32, 64, 32, 4}, {128, 64, 128, 16, 1}};
    if (arithmetic == Arithmetic::kBf16Matrix)
        return {{64, 16, 16, 16, 4}, {128, 64, 32, 32, 2}, {128, 128, 64, 32, 2}};
    if (arithmetic == Arithmetic::kDot) return {{64, 16, 32, 8, 4}, {128, 32, 64, 16, 2}, {128, 64, 128, 16, 2}};
    if (device.resident_shared_bytes <= 64 << 10)
        return {{64, 16, 32, 16, 4}, {128, 32, 32, 32, 2}, {128, 64, 64, 32, 2}, {128, 128, 64, 32, 4}};
    // Two groups of 64 tokens, which cover each other's barriers, beat one of 128 where both fit at full depth.
    const TileShape widest = device.fragment.transposes ? TileShape{128, 64, 32, 64, 4} : TileShape{128, 64, 64, 32, 4};
    return {{64, 16, 32, 16, 4}, {128, 32, 32, 32, 4}, widest};
}

// MOEBLAS_GPU_TILES lists shapes, such as "64x16/16x16/8,128x64/64x32/4".
std::vector<TileShape> wanted_shapes(const Capabilities& device, Arithmetic arithmetic, bool is_narrow = false) {
    std::vector<TileShape> shapes;
    const char* const text = std::getenv("MOEBLAS_GPU_TILES");
    for (const char* at = text; at != nullptr && *at != '\0';) {
        TileShape s{};
        int length = 0;
        const bool parsed =
            std::sscanf(at, "%3ux%3u/%3ux%3u/%2u%n", &s.n, &s.m, &s.warp_n, &s.warp_m, &s.stage_blocks, &length) == 5;
        const bool whole = std::ranges::all_of(std::array{s.n, s.m, s.warp_n, s.warp_m, s.stage_blocks},
                                               std::has_single_bit<uint32_t>);
        require(parsed && whole && s.n >= 32 && s.m >= 16 && s.warp_n <= s.n && s.warp_m <= s.m &&
                    (shapes.empty() || s.m > shapes.back().m),
                "MOEBLAS_GPU_TILES must list tiles of 32x16 or more by ascending tokens, in powers of two, as in "
                "64x16/16x16/8,128x64/64x32/4, but is {:?}",
                text);
        shapes.push_back(s);
        at += length + (at[length] == ',' ? 1 : 0);
    }
    if (!shapes.empty()) return shapes;
    shapes = default_shapes(device, arithmetic);
    // With a multiprocessor to itself, a group is bound by the latency of its stages, so it takes fewer.
    if (is_narrow && arithmetic == Arithmetic::kFloat) shapes[0] = {32, 16, 32, 16, 8};
    if (is_narrow && arithmetic == Arithmetic::kMatrix) shapes[0] = {64, 16, 16, 16, 8};
    return shapes;
}

struct Operands {
    uint32_t quads, groups, minimums;  // of a block; see kernels/gemm/dequantize.inc

    Operands(Arithmetic arithmetic, const Layout& layout)
        : quads(arithmetic == Arithmetic::kFloat        ? 8
                : arithmetic == Arithmetic::kBf16Matrix ? 4
                                                        : 2),
          groups(quads == 2 && layout.group == 16 ? 2 : 1),
          minimums(quads == 2 && (layout.has_minimum() || layout.has_wide_levels()) ? 1 : 0) {}
};

// A deep stage is not worth so much shared memory that few threads are left to a multiprocessor.
bool fits(const Capabilities& device, const Constants& constants) {
    constexpr uint32_t kWantedThreads = 256;
    const uint32_t groups =
        constants[kStageBlocks] > 2 ? ceil_div(kWantedThreads, std::max(constants[kThreads], 128U)) : 1;
    return shared_bytes(constants) <= std::min(device.shared_bytes, device.resident_shared_bytes / groups);
}

// Lanes that share a row of a fragment load its scale at half the cost, so a warp's longer side should be the rows.
Fragment oriented(Fragment fragment, const TileShape& shape) {
    if (fragment.transposes && shape.warp_m >= shape.warp_n) {
        std::swap(fragment.element_channels, fragment.element_tokens);
        std::swap(fragment.lane_channels, fragment.lane_tokens);
    }
    return fragment;
}

// The sizes of shared memory follow kernels/gemm/gemm.inc.
Constants tile_constants(const TileShape& shape, const Fragment& fragment, const Operands& operands) {
    const uint32_t warps_n = shape.n / shape.warp_n;
    const uint32_t warps_m = shape.m / shape.warp_m;
    const uint32_t run = ceil_div(std::max(std::min(4U, shape.warp_m), shape.warp_m / 4), fragment.m);
    const uint32_t padding = fragment.k * operands.groups > kBlockValues ? 1 : 0;
    const uint32_t rows = shape.n * (shape.stage_blocks * (operands.quads + padding) | 1) +
                          shape.m * (shape.stage_blocks * operands.quads | 1);
    const uint32_t scales = shape.stage_blocks * (operands.groups * (1 + operands.minimums) * shape.n +
                                                  (1 + operands.groups * operands.minimums) * shape.m);
    const uint32_t staged = rows + (operands.quads == 2 ? scales / 4 : 0);
    const uint32_t marks = operands.quads == 2 ? 33 * kMarkWords : 0;
    const uint32_t results = warps_m * run * fragment.m * (shape.n + 4) / 4;
    Constants constants =
        group_constants(warps_n * warps_m * fragment.lanes, std::max(staged, results), 0, shape.m + marks);
    constants[kStageBlocks] = shape.stage_blocks;
    constants[kWarpsN] = warps_n;
    constants[kWarpsM] = warps_m;
    constants[kFragmentsN] = shape.warp_n / fragment.n;
    constants[kFragmentsM] = shape.warp_m / fragment.m;
    constants[kRun] = run;
    set_fragment(constants, oriented(fragment, shape));
    return constants;
}

// Shrinks a shape until the device can run it, and until its threads can share out a stage evenly.
Constants fit_tile(const Capabilities& device, TileShape shape, const Fragment& fragment, const Operands& operands) {
    shape.n = group_size(device, shape.n);
    shape.warp_n = std::clamp(shape.warp_n, fragment.n, shape.n);
    shape.warp_m = std::max(shape.warp_m, fragment.m);
    // Narrow subgroups hold less each.
    shape.warp_n = std::min(shape.warp_n, fragment.lanes * shape.m / shape.warp_m);
    for (;;) {
        const Constants constants = tile_constants(shape, fragment, operands);
        const bool crowded = constants[kThreads] > group_size(device, shape.n * shape.stage_blocks);
        if (crowded && shape.warp_m < shape.m) {
            shape.warp_m *= 2;
        } else if (crowded) {
            shape.warp_n *= 2;
        } else if (fits(device, constants) || (shape.stage_blocks == 1 && shape.n == 64)) {
            return constants;
        } else if (shape.stage_blocks > 1) {
            shape.stage_blocks /= 2;
        } else {
            shape.n /= 2;
            shape.warp_n = std::min(shape.warp_n, shape.n);
        }
    }
}

// A warp that has a whole tile to itself leaves only K to be shared out, which is what kernels/gemm/small_m.inc does.
bool is_small_m(const TileShape& shape, Arithmetic arithmetic) {
    return arithmetic == Arithmetic::kFloat && shape.warp_n == shape.n && shape.warp_m == shape.m;
}

// The sizes of shared memory follow kernels/gemm/small_m.inc.
Constants small_m_constants(const TileShape& shape, uint32_t warps, uint32_t run) {
    const uint32_t staged = warps * (run * shape.n / 4 + 2 + shape.m * 8 + 1);
    Constants constants = group_constants(32 * warps, std::max(staged, shape.m * shape.n / 4), 0, shape.m);
    constants[kStageBlocks] = warps;
    constants[kFragmentsN] = shape.n / kStripChannels;
    constants[kFragmentsM] = shape.m;
    constants[kRun] = run;
    return constants;
}

// Shorter runs come before fewer warps.
Constants fit_small_m(const Capabilities& device, const TileShape& shape) {
    for (uint32_t warps = std::min(shape.stage_blocks, group_size(device, 256) / 32);; warps /= 2) {
        for (const uint32_t run : {16, 8}) {
            const Constants constants = small_m_constants(shape, std::bit_floor(warps), run);
            if (fits(device, constants) || (warps == 1 && run == 8)) return constants;
        }
    }
}

// The sizes of shared memory follow kernels/gemm/gemv.inc.
Constants fit_gemv(const Capabilities& device, const Operands& operands, uint32_t channels) {
    const uint32_t threads = group_size(device, device.is_software ? 128 : 256);
    uint32_t depth = operands.quads == 2 && !device.is_software ? 4 : 1;
    for (;; depth /= 2) {
        Constants constants = group_constants(threads, (operands.quads + 1) * depth * threads / channels,
                                              threads * depth * operands.groups * (1 + operands.minimums), 4 + 64);
        constants[kStageBlocks] = depth;
        constants[kFragmentN] = channels;
        if (depth == 1 || fits(device, constants)) return constants;
    }
}

Program gemm_program(const char* source, Arithmetic arithmetic, Constants constants, const Layout& layout,
                     uint32_t matrices) {
    set_layout(constants, layout);
    constants[kMatrices] = matrices;
    return {source, kPointersOf<GemmParams>, arithmetic, constants, true};
}

Tiling fit(const Capabilities& device, Arithmetic arithmetic, const Layout& layout, const TileShape& shape,
           uint32_t matrices) {
    const bool small_m = is_small_m(shape, arithmetic);
    const Constants constants = small_m
                                    ? fit_small_m(device, shape)
                                    : fit_tile(device, shape, fragment_of(device, arithmetic), {arithmetic, layout});
    const uint32_t channels = small_m ? shape.n : constants[kWarpsN] * constants[kFragmentsN] * constants[kFragmentN];
    require(channels >= matrices * kStripChannels,
            "MOEBLAS_GPU_TILES must give tiles of {} channels or more to a gate and up", matrices * kStripChannels);
    return {shape.m, channels / matrices,
            gemm_program(small_m ? "small_m" : "gemm", arithmetic, constants, layout, matrices)};
}

}  // namespace

void check_precision(const Capabilities& device, Precision precision) {
    if (precision == Precision::kFp8 || precision == Precision::kBf16) {
        fail(MOEBLAS_UNSUPPORTED, "{} precision is for CUDA only, but the device is {}",
             precision == Precision::kFp8 ? "fp8" : "bf16", device.name);
    }
}

Arithmetic choose_arithmetic(const Capabilities& device, const Layout& layout, Precision precision) {
    check_precision(device, precision);
    const bool integers = !layout.is_float() && layout.codes != Codes::kE4m3;
    return integers && precision != Precision::kF32 ? device.arithmetic : Arithmetic::kFloat;
}

Fragment fragment_of(const Capabilities& device, Arithmetic arithmetic) {
    if (!uses_matrices(arithmetic)) return {32, 32, 1, arithmetic == Arithmetic::kFloat ? 4U : 16U};
    Fragment fragment = device.fragment;
    if (arithmetic == Arithmetic::kBf16Matrix) fragment.k /= 2, fragment.transposes = false;
    return fragment;
}

std::vector<Tiling> choose_tilings(const Capabilities& device, Arithmetic arithmetic, const Layout& layout,
                                   uint32_t matrices, std::optional<int64_t> dense_n) {
    const auto is_narrow = [&](int64_t channels) {
        return dense_n && ceil_div(*dense_n, channels) < device.multiprocessors;
    };
    std::vector<Tiling> tilings;
    if (arithmetic != Arithmetic::kBf16Matrix) {
        const uint32_t channels = is_narrow(8) ? 8 : is_narrow(kStripChannels) ? 16 : kStripChannels;
        const Constants row = fit_gemv(device, {arithmetic, layout}, channels);
        tilings.push_back(
            {1, channels, gemm_program("gemv", std::min(arithmetic, Arithmetic::kDot), row, layout, matrices)});
    }
    for (const TileShape& shape : wanted_shapes(device, arithmetic, is_narrow(64)))
        tilings.push_back(fit(device, arithmetic, layout, shape, matrices));
    return tilings;
}

Tiling choose_tile(const Capabilities& device, Arithmetic arithmetic, const Layout& layout, uint32_t rows) {
    const std::vector<TileShape> shapes = wanted_shapes(device, arithmetic);
    TileShape shape = *std::ranges::lower_bound(shapes.begin(), shapes.end() - 1, rows, {}, &TileShape::m);
    shape.m = rows;
    shape.warp_m = std::min(shape.warp_m, rows);
    return fit(device, arithmetic, layout, shape, 1);
}

int64_t wanted_rows(const MoeShape& shape) {
    const int64_t pairs = shape.pairs();
    const int32_t experts = shape.experts;
    // Row by row, an expert is read once for each of its pairs, but nothing is sorted or staged.
    if (shape.tokens == 1 || pairs <= experts + std::min(ceil_div(experts, 2), 8)) return 1;
    return experts == 1 ? pairs : std::max<int64_t>(2, 3 * pairs / (2 * experts));
}

size_t fill_device(uint32_t multiprocessors, std::span<const Tiling> tilings, size_t index, int64_t rows, int64_t n) {
    // Row by row, the weights are read again for each. That takes as long as one tile does at about so many strips.
    constexpr int64_t kStripsAMultiprocessor = 4;
    const auto leaves_idle = [&](const Tiling& tiling) {
        return ceil_div(rows, tiling.rows) * ceil_div(n, tiling.channels) < multiprocessors;
    };
    while (index > 1 && leaves_idle(tilings[index])) --index;
    const int64_t strips = rows * ceil_div(n, kStripChannels) * tilings[0].program.constants[kMatrices];
    return strips <= kStripsAMultiprocessor * multiprocessors ? 0 : index;
}

}  // namespace moeblas::impl::shader
