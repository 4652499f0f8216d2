#define IN_PLACE
#include "gemm.inc"
