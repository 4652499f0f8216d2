#include "cpu/pack/fast_paths.hpp"

#include <random>

#include "cpu/pack/packing.hpp"

namespace moeblas::impl::cpu {
namespace {

// Each row is a trial of its own.
bool has_the_same_order(const BlockKernels& blocks, const RowCodec& codec) {
    const Layout& layout = blocks.layout;
    const int steps = chunk_steps(layout);
    const int64_t row_bytes = codec.bytes(steps * kStep);
    if (row_bytes != blocks.chunk_row_bytes) return false;

    std::vector<std::byte> file(kPanelRows * row_bytes);
    std::minstd_rand random;
    for (std::byte& byte : file) byte = static_cast<std::byte>(random() >> 8);
    const FileRows rows{file.data(), row_bytes, kPanelRows - 1};
    std::vector<std::byte> packed(chunk_bytes(layout, steps));
    for (int row = 0; row < kPanelRows; ++row)
        pack_row(layout, codec, rows.row(row), steps * kStep, packed.data(), row);

    std::vector<std::byte> result(packed.size());
    Prefetch nothing;
    blocks.pack({nullptr, steps, rows}, result.data(), nothing);
    return result == packed;
}

}  // namespace

FastPaths find_fast_paths(const Layout& layout, const RowCodec& codec, const Kernels& kernels) {
    FastPaths paths;
    for (const BlockKernels& blocks : kernels.blocks) {
        if (blocks.layout == layout && has_the_same_order(blocks, codec)) paths.blocks = &blocks;
    }
    if (paths.blocks == nullptr) paths.transposition = find_transposition(layout, codec);
    return paths;
}

}  // namespace moeblas::impl::cpu
