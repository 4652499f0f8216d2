// What an instruction set provides, with its types erased. Everything above this table is compiled once.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/compat/operands.hpp"
#include "backend/operands.hpp"
#include "backend/options.hpp"
#include "cpu/pack/panel.hpp"
#include "cpu/pack/transposition.hpp"

namespace moeblas::impl::cpu {

// All that a micro-kernel knows of a layout: w = scale * (code - bias) - minimum, with one code a byte. Many layouts
// share a form. With a minimum, there is no bias.
struct CodeForm {
    int group = kStep;
    int largest = 0;  // magnitude of a code, rounded up to 2^n - 1; for signed codes, 128
    bool has_minimum = false;
    bool extreme_scales = false;  // a scale times 2^24 may overflow
    bool masked = false;          // see TokenStep

    constexpr bool is_signed() const { return largest == 128; }
    constexpr int groups() const { return kStep / group; }
};

// How a row of activations is prepared: as TokenSteps, or with `group` 0 as elements.
struct InputForm {
    int group = 0, bias = 0;
    bool has_minimum = false;
    uint32_t origin = 0;  // what a dot product of zero is to read as
    bool masked = false;
    Element element = Element::kF32;

    constexpr bool operator==(const InputForm&) const = default;
};

// 32 activations, as scale * codes.
//
// A masked form is for 8-bit codes u on a processor whose unsigned operand must stay below 128. Its steps take two of
// these. The first has the activations' magnitudes, and the second their masks and the sum's start. u ^ mask is the
// signed byte u - 128, or for a negative activation its complement, 127 - u. The start makes up for both constants.
// Unlike a true change of sign, an exclusive or leaves the multipliers' ports free.
struct TokenStep {
    int8_t codes[kStep];  // -127 to 127
    float scale;
    // For each group, where its integer sum starts: origin - bias * (the sum of the codes). With a minimum, that start
    // is a constant, and this is the sum of the codes as a float.
    uint32_t terms[2];
};

// Where a run of quantized steps goes. A step with outliers has a second term: what its codes missed, quantized again.
struct QuantizedSteps {
    TokenStep* steps;
    TokenStep* residuals;   // written only for steps with outliers
    uint8_t* has_outliers;  // likewise, set to 1
    OutlierTest test;
};

constexpr int step_records(const auto& form) { return form.masked ? 2 : 1; }

constexpr int step_bytes(const InputForm& form) {
    return static_cast<int>(form.group != 0 ? step_records(form) * sizeof(TokenStep)
                                            : kStep * element_bytes(form.element));
}

// Weights that will be wanted soon. A kernel asks for a few lines at every step, so that memory is busy all along.
struct Prefetch {
    const std::byte* next = nullptr;
    int64_t advance = 0, step_bytes = 0;  // the second is a multiple of the first
    int64_t stream_stride = 0;            // from `next` to the same place in the following stream
    bool to_level_1 = false;              // and not only to level 2
};

// Of a kernel that waits for memory: see gemm/rounds.hpp. For any other, the extra instructions cost more.
inline constexpr int kStreams = 4;

// Sums are kept for up to this many panels side by side. The stride keeps tokens out of each other's cache sets.
inline constexpr int kBatchPanels = 4;
inline constexpr int kSumsStride = kBatchPanels * kPanelRows + 16;

// A panel's rows in a file, from a chunk's first column on.
struct FileRows {
    const std::byte* first;
    int64_t stride;
    int last;  // stands for all later ones too

    [[gnu::always_inline]] const std::byte* row(int index) const {
        return first + (index < last ? index : last) * stride;
    }
};

// Steps of a panel: packed, staged, or as they lie in a file.
struct Chunk {
    const std::byte* data;
    int steps;
    FileRows rows;               // in the place of `data`, for BlockKernels
    int begin = 0, end = steps;  // the steps that an integer tile multiplies: all, or one
};

// sums[token][0..32) += a few tokens times a chunk.
struct Tile {
    Chunk weights;
    const std::byte* const* inputs;  // a prepared row for each token...
    int64_t input_offset;            // ...and where in it these steps start
    float* sums;
    Prefetch prefetch;
};

inline constexpr int kMaxTileTokens = 8;

struct TileKernels {
    int tokens = 0;                                   // the most that one call takes
    std::array<void (*)(Tile&), kMaxTileTokens> run;  // for 1, 2, ... tokens
    std::array<int, kMaxTileTokens> passes;           // how often each walks the steps
    int streams = 1;                                  // that they prefetch
};

inline constexpr int kStageBytes = 24 << 10;

// Decodes `count` steps of a chunk, from `first` on.
struct Staging {
    Chunk chunk;
    int first, count;
    std::byte* stage;
    Prefetch prefetch;
};

// The shapes of a matrix unit's registers, in the form that AMX loads and stores.
struct alignas(kCacheLine) TileConfig {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

inline constexpr int kUnitTokens = 16;  // the most in one register
// With no padding, so that the stack has room for its many tokens.
inline constexpr int kUnitSumsStride = kBatchPanels * kPanelRows;

// Where the results of a panel will be copied: up to two cache lines of each row.
struct OutputPrefetch {
    std::byte *const *next = nullptr, *const *end = nullptr;
    int64_t offset = 0;
    int bytes = 0;
    int rows_per_step = 0;
};

// sums[token][0..32) += a batch of tokens times a chunk. The unit also reads the inputs, and spoils the sums, of
// further tokens, up to a multiple of kUnitTokens.
struct MatrixTile {
    Chunk weights;
    const std::byte* inputs;
    int64_t input_stride;
    int tokens;
    float* sums;
    Prefetch prefetch;  // of kStreams streams, for a pass over the steps for every two registers of tokens
    OutputPrefetch outputs;
};

// `multiply` may run only between the other two.
struct MatrixUnit {
    void (*enter)(int tokens, TileConfig& saved);
    void (*multiply)(MatrixTile& tile);
    void (*leave)(const TileConfig& saved);
};

// Makes a chunk from a file's rows, and prefetches for one pass over its steps.
using Packer = void (*)(const Chunk& file, std::byte* to, Prefetch& prefetch);

// The two ways to multiply by a chunk, which give the same bits. A few tokens read it directly. For more, it is decoded
// once into a stage, for kernels that know no layout.
struct ChunkReader {
    int direct_tokens = 0;  // the most for which that is the faster way
    TileKernels direct;
    void (*stage)(Staging& staging) = nullptr;
    int stage_passes = 1;   // how often that walks the steps
    Packer pack = nullptr;  // if a file's rows must first become a chunk, in an order that only this reader knows
};

// One layout in one precision.
struct Pipeline {
    InputForm input;
    ChunkReader packed;
    int stage_steps;
    TileKernels staged;
    MatrixUnit unit{};  // if it has functions, in the place of the three above
};

// For one order of a file's blocks, which they read in place.
struct BlockKernels {
    Layout layout;
    int chunk_row_bytes;    // that a whole chunk takes of a row in the file
    ChunkReader reader;     // for int8 products; absent unless it has a `stage`
    Packer pack = nullptr;  // for the packed order
};

inline constexpr size_t kBlockOrders = 28;  // in simd/block_orders.hpp

template <class T>
struct Range {
    const T *begin, *end;
    int64_t size() const { return end - begin; }
};

// The part of a Transposition that one chunk needs, and where it applies.
struct TranspositionJob {
    Range<Transposition::Load> code_loads, scale_loads, spare_loads;
    Range<Transposition::Move> moves;
    const Transposition::Term* terms;
    uint32_t code_flip;
    int scale_width;
    FileRows rows;
    int64_t row_bytes;
    std::byte* planes[kPlanes];
    // For each load, and for every few rows that it covers, one line is prefetched.
    static constexpr int kRowsPerPrefetch = 8;
    const std::byte* prefetch;
    int64_t prefetch_advance;
};

// Decodes runs of neighbouring elements of a strided layout, without a table's scales. Reads nothing beyond a run, and
// may write up to a step of floats beyond its end.
struct Runs {
    const std::byte* data;
    Encoding encoding;
    int64_t first, stride;  // the index of the first run, and from one run to the next
    int count, length;
    float* to;
    int to_stride;
};

struct Kernels {
    std::array<std::array<Pipeline, 2>, kLayouts.size()> pipelines;  // by layout and Precision
    const Pipeline* bf16_pipelines = nullptr;                        // by layout, if there is a matrix unit
    std::array<BlockKernels, kBlockOrders> blocks;
    bool prefetches_to_level_1 = false;
    void (*transpose)(TranspositionJob& job);
    void (*unstage)(const Chunk& floats, float* rows, int64_t stride);
    void (*widen)(const Runs& runs);
    void (*stage_rows)(const float* rows, int steps, float* floats);  // undoes `unstage` of stride kFloatChunkColumns
    void (*scale_cells)(const float* factors, int count, float* cells);  // of f32, with a factor for each row

    // Rows. Those given as floats are ours, and have room for a whole number of steps.
    void (*load)(const void* from, Element element, int count, float* to);  // fills the last step with zeros
    void (*store)(const float* from, int count, Element element, void* to);
    void (*scale)(float factor, int count, float* values);
    void (*add)(float factor, const void* from, Element element, int count, float* to);
    void (*activate)(const Activation& activation, const float* gate, int count, float* up);  // `gate` may be null
    void (*quantize)(const float* from, int steps, const InputForm& form, const QuantizedSteps& to);

    // For the ceilings. Each returns something that depends on all its work.
    uint32_t (*read_memory)(const std::byte* from, int64_t bytes, int streams);
    uint32_t (*repeat_dot)(int64_t rounds);
    int dot_operations;  // of one round
};

struct InstructionSet {
    const char* name;
    bool available;
    const Kernels* kernels;
    bool (*request)() = nullptr;  // asks the system for what the set needs

    bool make_ready() const { return available && (request == nullptr || request()); }
};

// Those of this build, in the order in which they are preferred.
std::vector<InstructionSet> instruction_sets();
// The one that is named, or else the best available.
InstructionSet choose_instruction_set(const KernelChoice& wanted = {});

}  // namespace moeblas::impl::cpu
