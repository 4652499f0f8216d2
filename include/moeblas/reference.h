/* The oracle: the calls of ops.h and layer.h in plain f64, on a tensor's own bytes, sharing no code with any device.
 *
 * Everything is dense and in host memory. These calls allocate, and use the default thread count. They are for
 * checking results, not for speed. */
#ifndef MOEBLAS_REFERENCE_H
#define MOEBLAS_REFERENCE_H

#include "moeblas/layer.h"

/* Writes the tensor's values as [experts][rows][columns]. `count` must be their number. */
MOEBLAS_API moeblas_status moeblas_reference_dequantize(const moeblas_tensor* tensor, float* values, int64_t count);

/* y = x * transpose(weights) + bias */
typedef struct moeblas_reference_gemm_args {
    size_t struct_size;
    int64_t tokens;
    const moeblas_tensor* weights; /* of one expert */
    const float* x;                /* [T][K] */
    const float* bias;             /* [N], optional */
    double* y;                     /* [T][N] */
    int64_t transposed;            /* nonzero: y = x * weights, with x [T][N], y [T][K] and no bias */
} moeblas_reference_gemm_args;

MOEBLAS_API moeblas_status moeblas_reference_gemm(const moeblas_reference_gemm_args* args);

/* A token's margin is the least gap in rank that decided which experts it got. Where that is near f32's rounding
 * error, a device may rightly choose otherwise. It is infinite where there was no choice to make. */
typedef struct moeblas_reference_route_args {
    size_t struct_size;
    int64_t tokens;
    const float* logits;         /* [T][E] */
    const float* selection_bias; /* [E], optional */
    const float* expert_scale;   /* [E], optional */
    int32_t* ids;                /* out: [T][R] */
    double* weights;             /* out: [T][R] */
    double* margins;             /* out: [T], optional */
} moeblas_reference_route_args;

/* The desc's max_tokens is ignored. */
MOEBLAS_API moeblas_status moeblas_reference_route(const moeblas_route_desc* desc,
                                                   const moeblas_reference_route_args* args);

typedef struct moeblas_reference_layer_args {
    size_t struct_size;
    int64_t tokens;
    const float* x;               /* [T][H] */
    const int32_t* ids;           /* [T][R], optional: takes the router's place... */
    const float* routing_weights; /* [T][R]: ...with these; left out, all are 1 */
    double* y;                    /* [T][H] */
    double* margins;              /* out: [T], optional: as in moeblas_reference_route_args */
    const int32_t* token_ids;     /* [T], as in moeblas_layer_args */
} moeblas_reference_layer_args;

MOEBLAS_API moeblas_status moeblas_reference_layer(const moeblas_layer_desc* desc,
                                                   const moeblas_reference_layer_args* args);

#endif
