// Picks the MMA, which multiplies and accumulates a fragment: mma_lanes.inc, or the back end's own mma_matrix.inc.

VALUE(kElements, kFragmentN * kFragmentM / kLanes)

// A lane's element lies at the lane's own channel and token plus the element's. See Fragment.
FUNCTION uint nibble(uint nibbles, uint index) { return (nibbles >> (4u * index)) & 15u; }
FUNCTION uint element_channel(uint element) { return nibble(kElementChannels, element); }
FUNCTION uint element_token(uint element) { return nibble(kElementTokens, element); }

#ifdef MATRIX_MMA
FUNCTION uint lane_offset(uint lane, uint nibbles) {
    uint offset = 0u;
    UNROLL for (uint bit = 0u; bit < 7u; ++bit) offset += ((lane >> bit) & 1u) * nibble(nibbles, bit);
    return offset;
}
#define ANY_NIBBLE(n) ((n | (n >> 4) | (n >> 8) | (n >> 12) | (n >> 16) | (n >> 20) | (n >> 24)) & 15u)
VALUE(kLaneChannelBits, ANY_NIBBLE(kLaneChannels))
VALUE(kLaneTokenBits, ANY_NIBBLE(kLaneTokens))
#include "mma_matrix.inc"
FUNCTION uint lane_channel() { return lane_offset(lane_index(), kLaneChannels); }
FUNCTION uint lane_token() { return lane_offset(lane_index(), kLaneTokens); }
#else
#include "mma_lanes.inc"
#endif
