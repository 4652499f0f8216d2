// Finds out two things that Vulkan leaves open: which elements of a matrix each lane holds, and whether fma is fused.
// One subgroup writes 8 words a lane, each channel * kFragmentM + token, and then the count of elements and the
// answer.
#include "elements.inc"
#include "mma.inc"

#define Params PeakParams

void run(Params a, Shared s) {
    for (uint i = thread_index(); i < kWordCount; i += kThreads) WORD(s, i) = i;
    sync_group();
    Dots places;
    coopMatLoad(places, shared_words, 0u, kFragmentM, gl_CooperativeMatrixLayoutRowMajor);
    UNROLL for (uint i = 0u; i < kElements; ++i) store_word(a.memory, 8u * lane_index() + i, uint(places[i]));
    if (thread_index() != 0u) return;
    // a.rounds is 4097, whose square needs 25 bits.
    store_word(a.memory, 8u * kLanes, uint(places.length()));
    store_word(a.memory, 8u * kLanes + 1u, uint(fused(float(a.rounds), float(a.rounds), -16785408.0f)));
}
