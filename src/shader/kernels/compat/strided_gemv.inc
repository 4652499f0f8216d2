#define STRIDED
#include "gemv.inc"
