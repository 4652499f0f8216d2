// The transposed product on Hopper, with both operands in shared memory. Compiled for sm_90a alone.
#include "cuda/kernels/backward/transposed_gemm.cuh"
#include "cuda/kernels/ptx/copy.cuh"

// As in wgmma.cuh, one jump inside the asm statement picks the instructions' width. The sums are numbered from %3.
// clang-format off
#define MOEBLAS_SUMS_8 "%3,%4,%5,%6"
#define MOEBLAS_SUMS_16 MOEBLAS_SUMS_8 ",%7,%8,%9,%10"
#define MOEBLAS_SUMS_24 MOEBLAS_SUMS_16 ",%11,%12,%13,%14"
#define MOEBLAS_SUMS_32 MOEBLAS_SUMS_24 ",%15,%16,%17,%18"
#define MOEBLAS_SUMS_40 MOEBLAS_SUMS_32 ",%19,%20,%21,%22"
#define MOEBLAS_SUMS_48 MOEBLAS_SUMS_40 ",%23,%24,%25,%26"
#define MOEBLAS_SUMS_56 MOEBLAS_SUMS_48 ",%27,%28,%29,%30"
#define MOEBLAS_SUMS_64 MOEBLAS_SUMS_56 ",%31,%32,%33,%34"
#define MOEBLAS_SUMS_72 MOEBLAS_SUMS_64 ",%35,%36,%37,%38"
#define MOEBLAS_SUMS_80 MOEBLAS_SUMS_72 ",%39,%40,%41,%42"
#define MOEBLAS_SUMS_88 MOEBLAS_SUMS_80 ",%43,%44,%45,%46"
#define MOEBLAS_SUMS_96 MOEBLAS_SUMS_88 ",%47,%48,%49,%50"
#define MOEBLAS_SUMS_104 MOEBLAS_SUMS_96 ",%51,%52,%53,%54"
#define MOEBLAS_SUMS_112 MOEBLAS_SUMS_104 ",%55,%56,%57,%58"
#define MOEBLAS_SUMS_120 MOEBLAS_SUMS_112 ",%59,%60,%61,%62"
#define MOEBLAS_SUMS_128 MOEBLAS_SUMS_120 ",%63,%64,%65,%66"
#define MOEBLAS_SUMS_136 MOEBLAS_SUMS_128 ",%67,%68,%69,%70"
#define MOEBLAS_SUMS_144 MOEBLAS_SUMS_136 ",%71,%72,%73,%74"
#define MOEBLAS_SUMS_152 MOEBLAS_SUMS_144 ",%75,%76,%77,%78"
#define MOEBLAS_SUMS_160 MOEBLAS_SUMS_152 ",%79,%80,%81,%82"
#define MOEBLAS_SUMS_168 MOEBLAS_SUMS_160 ",%83,%84,%85,%86"
#define MOEBLAS_SUMS_176 MOEBLAS_SUMS_168 ",%87,%88,%89,%90"
#define MOEBLAS_STEP(N, A, B) \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MOEBLAS_SUMS_##N "}, " A ", " B ", 1, 1, 1, 0, 0;"
#define MOEBLAS_WIDTH(N) "width" #N ": wgmma.fence.sync.aligned;"                                                   \
    MOEBLAS_STEP(N, "%0", "%1") MOEBLAS_STEP(N, "a1", "b1") MOEBLAS_STEP(N, "a2", "b2") MOEBLAS_STEP(N, "a3", "b3") \
    "wgmma.commit_group.sync.aligned; bra.uni done;"
#define MOEBLAS_LABEL(N) ", width" #N
#define MOEBLAS_EACH(DO) DO(8) DO(16) DO(24) DO(32) DO(40) DO(48) DO(56) DO(64) DO(72) DO(80) DO(88) DO(96) DO(104) \
    DO(112) DO(120) DO(128) DO(136) DO(144) DO(152) DO(160) DO(168) DO(176)
#define MOEBLAS_DEEPER(OF, NAME) "mov.b64 {low, high}, " OF "; add.s32 low, low, 2; mov.b64 " NAME "1, {low, high};" \
    "add.s32 low, low, 2; mov.b64 " NAME "2, {low, high}; add.s32 low, low, 2; mov.b64 " NAME "3, {low, high};"
#define MOEBLAS_4(OF, i) "+f"(OF[i]), "+f"(OF[i + 1]), "+f"(OF[i + 2]), "+f"(OF[i + 3])
#define MOEBLAS_8(OF, i) MOEBLAS_4(OF, i), MOEBLAS_4(OF, i + 4)
#define MOEBLAS_40(OF, i) \
    MOEBLAS_8(OF, i), MOEBLAS_8(OF, i + 8), MOEBLAS_8(OF, i + 16), MOEBLAS_8(OF, i + 24), MOEBLAS_8(OF, i + 32)
#define MOEBLAS_ALL(OF) MOEBLAS_40(OF, 0), MOEBLAS_40(OF, 40), MOEBLAS_8(OF, 80)
// clang-format on

namespace moeblas::impl::cuda {
namespace {

struct TransposedWgmma : TmaCopy {
    static constexpr int kBlockM = 176, kNTiles = 2;
    using Sums = float[kBlockM / 2];

    // A block starts with 128 registers a thread.
    static MOEBLAS_DEVICE void become_copier() { asm volatile("setmaxnreg.dec.sync.aligned.u32 32;"); }
    static MOEBLAS_DEVICE void become_dequantizer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 64;"); }
    static MOEBLAS_DEVICE void become_multiplier() { asm volatile("setmaxnreg.inc.sync.aligned.u32 208;"); }

    // In units of 16 bytes: the swizzle, the step to the next 8 rows, and the address.
    static MOEBLAS_DEVICE uint64_t descriptor(uint32_t address, uint64_t group_bytes) {
        return 1ULL << 62 | group_bytes / 16 << 32 | (address >> 4 & 0x3fff);
    }

    static MOEBLAS_DEVICE void start(Sums& sums, uint32_t weights, uint32_t tokens, int rows) {
        uint64_t a = descriptor(weights, kSwizzleBytes), b = descriptor(tokens, kStageChunks * kSwizzleBytes);
        int width = (rows + 7) >> 3;
        // clang-format off
        asm volatile("{ .reg .b64 a1, a2, a3, b1, b2, b3; .reg .b32 low, high;"
                     MOEBLAS_DEEPER("%0", "a") MOEBLAS_DEEPER("%1", "b")
                     "widths: .branchtargets done" MOEBLAS_EACH(MOEBLAS_LABEL) "; brx.idx.uni %2, widths;"
                     MOEBLAS_EACH(MOEBLAS_WIDTH) "done: }"
                     : "+l"(a), "+l"(b), "+r"(width), MOEBLAS_ALL(sums));
        // clang-format on
    }

    // Nothing is in flight afterwards. Meanwhile the other warpgroup keeps the tensor cores busy.
    static MOEBLAS_DEVICE void multiply(Sums (&both)[kNTiles], uint32_t weights, uint32_t tokens,
                                        const int (&rows)[kNTiles]) {
        start(both[0], weights, tokens, rows[0]);
        start(both[1], weights + 2 * kDecodedChunkBytes, tokens, rows[1]);
        asm volatile("wgmma.wait_group.sync.aligned 0;" : MOEBLAS_ALL(both[0])::"memory");
        asm volatile("" : MOEBLAS_ALL(both[1]));
    }
};

}  // namespace

TransposedKernel wgmma_transposed_kernel() { return transposed::kernel<TransposedWgmma>(); }

}  // namespace moeblas::impl::cuda
