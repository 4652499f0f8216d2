// NEON with the dot-product extension. Tiles of 8 rows by up to 4 tokens, all in registers, bound by sdot.
#include "cpu/isa/neon.hpp"

#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::neon {
namespace {

struct Isa : Neon<Isa> {
    static constexpr int kDirectTileTokens = 4;
    static constexpr int direct_tokens(Layout layout) { return layout.bits == 8 ? INT_MAX : 4; }
    static constexpr int tile_tokens(CodeForm /*form*/) { return 4; }
    static constexpr int tile_vectors(CodeForm /*form*/, int tokens) { return tokens <= 2 ? 4 : 2; }
};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();

}  // namespace moeblas::impl::cpu::neon
