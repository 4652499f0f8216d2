// Reads and multiplies for its own sake, to find the device's ceilings.
#include "elements.inc"
#include "prepared.inc"
#include "dequantize.inc"
#include "dots.inc"
#include "mma.inc"

#define Params PeakParams

FUNCTION void run(Params a, Shared s) {
    if (group_index() >= a.groups) return;
    uint thread = thread_index();
    uint4 folded = make_uint4(thread, 1u, 2u, 3u);
    Ptr memory = a.memory + wide(group_index()) * wide(16u * kThreads * a.reads) + 16u * thread;
    ROLLED for (uint first = 0u; first < a.reads; first += 8u) {
        UNROLL for (uint i = 0u; i < 8u; ++i) folded ^= load128(memory + 16u * kThreads * (first + i));
    }

    store_quad(s, thread, (folded * 0x9e3779b1u & 0x807fffffu) | 0x3c000000u);
    sync_group();
    FragmentW w = load_w(s, 0u, 2u, 0u);
    FragmentX xs[kPeakChains];
    Dots dots[kPeakChains];
    UNROLL for (uint i = 0u; i < kPeakChains; ++i) {
        xs[i] = load_x(s, 2u * i, 2u, 0u);
        dots[i] = START_DOTS(ZERO_DOT);
    }
    ROLLED for (uint first = 0u; first < a.rounds; first += 4u) {
        UNROLL for (uint i = 0u; i < 4u * kPeakChains; ++i) {
            dots[i % kPeakChains] = multiply(w, xs[i % kPeakChains], dots[i % kPeakChains]);
        }
    }
    float sum = 0.0f;
    UNROLL for (uint i = 0u; i < kPeakChains * kElements; ++i) {
        sum += to_float(DOT_AT(dots[i / kElements], i % kElements));
    }
    if (sum == 0.3f) store32(a.memory, 1u);  // keeps the work alive
}
