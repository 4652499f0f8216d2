#define IN_PLACE
#include "gemv.inc"
