// The MMA for devices without matrix instructions. A warp is any 32 threads, which need not be a subgroup. A
// fragment is 32 channels, one to a lane, by one token, which all lanes read at once.
//
// An MMA multiplies fragments that lie in shared memory. It defines the names below.

#define FragmentW uint4
#define FragmentX uint4
#define Dots Dot
#define START_DOTS(value) (value)
#define DOT_AT(dots, element) (dots)

VALUE(kLaneChannelBits, 31)
VALUE(kLaneTokenBits, 0)

FUNCTION uint warp_index() { return thread_index() / 32u; }
FUNCTION uint lane_channel() { return thread_index() % 32u; }
FUNCTION uint lane_token() { return 0u; }

// `at` is the first row's quad, and `stride` the quads from one row to the next. `part` counts fragments along K.
FUNCTION FragmentW load_w(Shared s, uint at, uint stride, uint part) {
    return load_quad(s, at + lane_channel() * stride + part);
}
FUNCTION FragmentX load_x(Shared s, uint at, uint stride, uint part) { return load_quad(s, at + part); }
FUNCTION Dots multiply(FragmentW w, FragmentX x, Dots dots) { return add_dot(w, x, dots); }
