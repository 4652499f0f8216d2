// AVX2 with AVX-VNNI. Tiles of 16 rows by up to 6 tokens: 12 chains of vpdpbusd, which cover its latency. With only 16
// registers, the float sums stay in level 1.
#include "cpu/isa/vnni.hpp"
#include "cpu/isa/ymm.hpp"
#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::avx_vnni {
namespace {

struct Isa : Ymm<Isa>, Vnni<Isa> {
    static constexpr int tile_tokens(CodeForm /*form*/) { return 6; }
    static constexpr int tile_vectors(CodeForm /*form*/, int tokens) { return tokens <= 2 ? 4 : 2; }

    // With the intrinsic, GCC 12 copies the sum before and after every use.
    MOEBLAS_INLINE static U add_products(U sums, U codes, U inputs) {
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
        return sums;
    }
};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();

}  // namespace moeblas::impl::cpu::avx_vnni
