#define GIVEN_SUMS
#include "gemm.inc"
