#include "shader/heuristics/tiling.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "shader/pack/records.hpp"

namespace moeblas::impl::shader {
namespace {

// A tile, and each team's share of it, in channels and tokens; and the blocks of a stage.
struct TileShape {
    uint32_t channels, tokens, team_channels, team_tokens, depth;
};

std::vector<TileShape> default_shapes(const Capabilities& device, Engine engine) {
    // A processor gains little from a choice, and takes long to compile each.
    if (device.is_software && engine == Engine::kFloat) return {{64, 16, 64, 16, 2}};
    if (device.is_software) return {{64, 16, 32, engine == Engine::kMatrix ? 16U : 8U, 2}};
    if (engine == Engine::kFloat) return {{64, 16, 64, 16, 4}, {64, 32, 64, 32, 4}, {128, 64, 128, 16, 1}};
    if (engine == Engine::kDot) return {{64, 16, 32, 8, 4}, {128, 32, 64, 16, 2}, {128, 64, 128, 16, 2}};
    if (device.resident_shared_bytes <= 64 << 10)
        return {{64, 16, 32, 16, 4}, {128, 32, 32, 32, 2}, {128, 64, 64, 32, 2}, {128, 128, 64, 32, 4}};
    // Two groups of 64 tokens, which cover each other's barriers, beat one of 128 where both fit at full depth.
    const TileShape widest = device.fragment.transposes ? TileShape{128, 64, 32, 64, 4} : TileShape{128, 64, 64, 32, 4};
    return {{64, 16, 32, 16, 4}, {128, 32, 32, 32, 4}, widest};
}

// MOEBLAS_GPU_TILES lists shapes, such as "64x16/16x16/8,128x64/64x32/4".
std::vector<TileShape> wanted_shapes(const Capabilities& device, Engine engine) {
    std::vector<TileShape> shapes;
    const char* const text = std::getenv("MOEBLAS_GPU_TILES");
    for (const char* at = text; at != nullptr && *at != '\0';) {
        TileShape s{};
        int length = 0;
        const bool parsed = std::sscanf(at, "%3ux%3u/%3ux%3u/%2u%n", &s.channels, &s.tokens, &s.team_channels,
                                        &s.team_tokens, &s.depth, &length) == 5;
        const bool whole = std::ranges::all_of(
            std::array{s.channels, s.tokens, s.team_channels, s.team_tokens, s.depth}, std::has_single_bit<uint32_t>);
        require(parsed && whole && s.channels >= 64 && s.tokens >= 16 && s.team_channels <= s.channels &&
                    s.team_tokens <= s.tokens && (shapes.empty() || s.tokens > shapes.back().tokens),
                "MOEBLAS_GPU_TILES must list tiles of 64x16 or more by ascending tokens, in powers of two, as in "
                "64x16/16x16/8,128x64/64x32/4, but is {:?}",
                text);
        shapes.push_back(s);
        at += length + (at[length] == ',' ? 1 : 0);
    }
    return shapes.empty() ? default_shapes(device, engine) : shapes;
}

struct Operands {
    uint32_t quads, groups, minimums;  // of a block; see kernels/gemm/dequantize.inc

    Operands(Engine engine, const Layout& layout)
        : quads(engine == Engine::kFloat ? 8 : 2),
          groups(engine != Engine::kFloat && layout.group == 16 ? 2 : 1),
          minimums(engine != Engine::kFloat && layout.has_minimum() ? 1 : 0) {}
};

// A deep stage is not worth so much shared memory that few threads are left to a multiprocessor.
bool fits(const Capabilities& device, const Constants& constants) {
    constexpr uint32_t kWantedThreads = 256;
    const uint32_t groups = constants[kDepth] > 2 ? ceil_div(kWantedThreads, std::max(constants[kThreads], 128U)) : 1;
    return shared_bytes(constants) <= std::min(device.shared_bytes, device.resident_shared_bytes / groups);
}

// Lanes that share a row of a fragment load its scale at half the cost, so a team's longer side should be the rows.
Fragment oriented(Fragment fragment, const TileShape& shape) {
    if (fragment.transposes && shape.team_tokens >= shape.team_channels) {
        std::swap(fragment.element_channels, fragment.element_tokens);
        std::swap(fragment.lane_channels, fragment.lane_tokens);
    }
    return fragment;
}

// The sizes of shared memory follow kernels/gemm/gemm.inc.
Constants tile_constants(const TileShape& shape, const Fragment& fragment, const Operands& operands) {
    const uint32_t channel_teams = shape.channels / shape.team_channels;
    const uint32_t token_teams = shape.tokens / shape.team_tokens;
    const uint32_t run = ceil_div(std::max(std::min(4U, shape.team_tokens), shape.team_tokens / 4), fragment.tokens);
    const uint32_t padding = fragment.depth * operands.groups > kBlockValues ? 1 : 0;
    const uint32_t rows = shape.channels * (shape.depth * (operands.quads + padding) | 1) +
                          shape.tokens * (shape.depth * operands.quads | 1);
    const uint32_t scales = shape.depth * (operands.groups * (1 + operands.minimums) * shape.channels +
                                           (1 + operands.groups * operands.minimums) * shape.tokens);
    const uint32_t staged = rows + (operands.quads == 2 ? scales / 4 : 0);
    const uint32_t marks = operands.quads == 2 ? 33 * kMarkWords : 0;
    const uint32_t results = token_teams * run * fragment.tokens * (shape.channels + 4) / 4;
    Constants constants = group_constants(channel_teams * token_teams * fragment.lanes, std::max(staged, results), 0,
                                          shape.tokens + marks);
    constants[kDepth] = shape.depth;
    constants[kChannelTeams] = channel_teams;
    constants[kTokenTeams] = token_teams;
    constants[kLefts] = shape.team_channels / fragment.channels;
    constants[kRights] = shape.team_tokens / fragment.tokens;
    constants[kRun] = run;
    set_fragment(constants, oriented(fragment, shape));
    return constants;
}

// Shrinks a shape until the device can run it, and until its threads can share out a stage evenly.
Constants fit_tile(const Capabilities& device, TileShape shape, const Fragment& fragment, const Operands& operands) {
    shape.channels = group_size(device, shape.channels);
    shape.team_channels = std::clamp(shape.team_channels, fragment.channels, shape.channels);
    shape.team_tokens = std::max(shape.team_tokens, fragment.tokens);
    // Narrow subgroups hold less each.
    shape.team_channels = std::min(shape.team_channels, fragment.lanes * shape.tokens / shape.team_tokens);
    for (;;) {
        const Constants constants = tile_constants(shape, fragment, operands);
        const bool crowded = constants[kThreads] > group_size(device, shape.channels * shape.depth);
        if (crowded && shape.team_tokens < shape.tokens) {
            shape.team_tokens *= 2;
        } else if (crowded) {
            shape.team_channels *= 2;
        } else if (fits(device, constants) || (shape.depth == 1 && shape.channels == 64)) {
            return constants;
        } else if (shape.depth > 1) {
            shape.depth /= 2;
        } else {
            shape.channels /= 2;
            shape.team_channels = std::min(shape.team_channels, shape.channels);
        }
    }
}

// A team that has a whole tile to itself leaves only K to be shared out, which is what kernels/gemm/small_m.inc does.
bool is_split(const TileShape& shape, Engine engine) {
    return engine == Engine::kFloat && shape.team_channels == shape.channels && shape.team_tokens == shape.tokens;
}

// The sizes of shared memory follow kernels/gemm/small_m.inc.
Constants split_constants(const TileShape& shape, uint32_t teams, uint32_t run) {
    const uint32_t staged = teams * (run * shape.channels / 4 + 2 + shape.tokens * 8 + 1);
    Constants constants =
        group_constants(32 * teams, std::max(staged, shape.tokens * shape.channels / 4), 0, shape.tokens);
    constants[kDepth] = teams;
    constants[kLefts] = shape.channels / kStripChannels;
    constants[kRights] = shape.tokens;
    constants[kRun] = run;
    return constants;
}

// Shorter runs come before fewer teams.
Constants fit_split(const Capabilities& device, const TileShape& shape) {
    for (uint32_t teams = std::min(shape.depth, group_size(device, 256) / 32);; teams /= 2) {
        for (const uint32_t run : {16, 8}) {
            const Constants constants = split_constants(shape, std::bit_floor(teams), run);
            if (fits(device, constants) || (teams == 1 && run == 8)) return constants;
        }
    }
}

// The sizes of shared memory follow kernels/gemm/gemv.inc.
Constants fit_row(const Capabilities& device, const Operands& operands) {
    const uint32_t threads = group_size(device, device.is_software ? 128 : 256);
    uint32_t depth = operands.quads == 2 && !device.is_software ? 4 : 1;
    for (;; depth /= 2) {
        Constants constants = group_constants(threads, operands.quads == 2 ? 3 * depth * threads / 32 : 0,
                                              threads * depth * operands.groups * (1 + operands.minimums), 4 + 64);
        constants[kDepth] = depth;
        if (depth == 1 || fits(device, constants)) return constants;
    }
}

Program product_program(const char* source, Engine engine, Constants constants, const Layout& layout,
                        uint32_t matrices) {
    set_layout(constants, layout);
    constants[kMatrices] = matrices;
    return {source, kPointersOf<ProductArguments>, engine, constants, true};
}

Tiling fit(const Capabilities& device, Engine engine, const Layout& layout, const TileShape& shape, uint32_t matrices) {
    const bool split = is_split(shape, engine);
    const Constants constants =
        split ? fit_split(device, shape) : fit_tile(device, shape, fragment_of(device, engine), {engine, layout});
    const uint32_t channels =
        split ? shape.channels : constants[kChannelTeams] * constants[kLefts] * constants[kFragmentChannels];
    return {shape.tokens, channels / matrices / kStripChannels,
            product_program(split ? "small_m" : "gemm", engine, constants, layout, matrices)};
}

}  // namespace

void check_precision(const Capabilities& device, Precision precision) {
    if (precision == Precision::kFp8)
        fail(MOEBLAS_UNSUPPORTED, "fp8 precision is for CUDA only, but the device is {}", device.name);
}

Engine choose_engine(const Capabilities& device, const Layout& layout, Precision precision) {
    check_precision(device, precision);
    const bool integers = !layout.is_float() && layout.codes != Codes::kE4m3;
    return integers && precision == Precision::kAuto ? device.engine : Engine::kFloat;
}

Fragment fragment_of(const Capabilities& device, Engine engine) {
    return engine == Engine::kMatrix ? device.fragment : Fragment{32, 32, 1, engine == Engine::kFloat ? 4U : 16U};
}

std::vector<Tiling> choose_tilings(const Capabilities& device, Engine engine, const Layout& layout, uint32_t matrices) {
    const Constants row = fit_row(device, {engine, layout});
    std::vector<Tiling> tilings = {
        {1, 1, product_program("gemv", std::min(engine, Engine::kDot), row, layout, matrices)}};
    for (const TileShape& shape : wanted_shapes(device, engine))
        tilings.push_back(fit(device, engine, layout, shape, matrices));
    return tilings;
}

Tiling choose_tile(const Capabilities& device, Engine engine, const Layout& layout, uint32_t rows) {
    const std::vector<TileShape> shapes = wanted_shapes(device, engine);
    TileShape shape = *std::ranges::lower_bound(shapes.begin(), shapes.end() - 1, rows, {}, &TileShape::tokens);
    shape.tokens = rows;
    shape.team_tokens = std::min(shape.team_tokens, rows);
    return fit(device, engine, layout, shape, 1);
}

int64_t Load::wanted_rows() const {
    // Row by row, an expert is read once for each of its pairs, but nothing is sorted or staged.
    if (tokens == 1 || pairs() <= experts + std::min(ceil_div(experts, 2), 8)) return 1;
    return experts == 1 ? pairs() : std::max<int64_t>(2, 3 * pairs() / (2 * experts));
}

}  // namespace moeblas::impl::shader
