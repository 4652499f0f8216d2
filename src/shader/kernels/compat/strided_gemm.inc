#define STRIDED
#include "gemm.inc"
