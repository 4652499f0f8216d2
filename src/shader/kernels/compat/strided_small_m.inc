#define IN_PLACE
#include "small_m.inc"
