/* Quantizers, so that float weights can be used without another tool. docs/guide/formats.md gives their errors.
 * moeblas_reference_dequantize goes the other way. */
#ifndef MOEBLAS_QUANTIZE_H
#define MOEBLAS_QUANTIZE_H

#include "moeblas/core.h"

typedef struct moeblas_quantize_options {
    size_t struct_size;
    int64_t threads; /* 0 takes the default count. The result does not depend on it */
} moeblas_quantize_options;

/* Writes an f32, f16 or bf16 tensor as `type`, with no gaps, to host memory. `bytes` must be the result's size.
 *
 * The types are Q1_0, Q2_0, Q4_0, Q8_0, Q4_K, Q6_K, MXFP4, INT4_G32, INT4_G128 and FP8. A weight that is not finite, or
 * too large for the type, is refused with its position, and nothing is written. `options` may be NULL. */
MOEBLAS_API moeblas_status moeblas_quantize(const moeblas_tensor* from, moeblas_type type,
                                            const moeblas_quantize_options* options, void* to, int64_t bytes);

#endif
