/* CUDA only: the activation function as a step of its own, and its gradient. A training pass keeps gate's and up's
 * products for its backward pass, so it cannot leave that step to moe_gemm. These are hot calls that need no plan. */
#ifndef MOEBLAS_TRAINING_H
#define MOEBLAS_TRAINING_H

#include "moeblas/ops.h"

typedef struct moeblas_activation_desc {
    size_t struct_size;
    int64_t pairs; /* P */
    int64_t width; /* I */
    int32_t gated; /* nonzero: a row of products is gate's I values and then up's, so W is 2 * I. Otherwise W is I */
    moeblas_activation activation;
    float limit; /* as in moeblas_moe_gemm_desc */
    float alpha; /* as in moeblas_moe_gemm_desc */
} moeblas_activation_desc;

typedef struct moeblas_activate_args {
    size_t struct_size;
    moeblas_view products; /* [P][W] */
    /* i32 [P][1], optional. moe_gemm does not touch the rows of a pair whose id is not one of `experts`, so here they
     * become 0, both in y and in `products`. */
    moeblas_view ids;
    int64_t experts;
    moeblas_view y; /* [P][I] */
} moeblas_activate_args;

MOEBLAS_API moeblas_status moeblas_activate(moeblas_device* device, const moeblas_activation_desc* desc,
                                            const moeblas_activate_args* args, moeblas_stream stream);

typedef struct moeblas_activate_backward_args {
    size_t struct_size;
    moeblas_view products;      /* [P][W] */
    moeblas_view grad_y;        /* [P][I] */
    moeblas_view factors;       /* f32 [P][W / I]: they multiply gate's and up's gradients, as a routing weight does */
    moeblas_view grad_products; /* out: [P][W]; may be `products` */
    moeblas_view dots;          /* out: f32 [P][1], the dot product of grad_y and y: a routing weight's gradient */
} moeblas_activate_backward_args;

MOEBLAS_API moeblas_status moeblas_activate_backward(moeblas_device* device, const moeblas_activation_desc* desc,
                                                     const moeblas_activate_backward_args* args, moeblas_stream stream);

#endif
