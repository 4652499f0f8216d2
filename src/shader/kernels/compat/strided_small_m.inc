#define STRIDED
#include "small_m.inc"
