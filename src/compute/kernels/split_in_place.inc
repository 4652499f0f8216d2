#define IN_PLACE
#include "split.inc"
