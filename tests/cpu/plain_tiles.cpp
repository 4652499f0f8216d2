#include "plain_tiles.hpp"

#include <cmath>

#include "cpu/isa/portable.hpp"
#include "cpu/simd/matrix_kernel.hpp"

namespace moeblas::impl::cpu {
namespace {

struct PlainVectors : Portable<PlainVectors> {
    static constexpr bool kFusedMultiplyAdd = true;
    [[gnu::noinline]] static F fma(F a, F b, F c) {
        for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
        return c;
    }
};

}  // namespace

const InstructionSet& with_plain_tiles() {
    static const Kernels kernels =
        MatrixKernelTable<PlainVectors, PlainTiles>::add_to(*choose_instruction_set().kernels);
    static const InstructionSet set{"tiles", true, &kernels};
    return set;
}

}  // namespace moeblas::impl::cpu
