/* Plans and the hot calls.
 *
 * T tokens, E experts, R experts a token (`top_k`), K inputs, N outputs. A pair is token t with its slot s < R, and
 * its position is t * R + s. An expert id outside [0, E) means "not here": the pair adds nothing.
 *
 * A plan depends on shapes and types, never on pointers, and is immutable: threads may share one, each with its own
 * workspace. Hot calls neither allocate nor wait for the device. A token's result has the same bits whatever else is
 * in the batch, unless the device is `batch_dependent`. Inputs, outputs and addends are f32, f16 or bf16; every other
 * view has the type noted beside it. Outputs must not overlap inputs, except where noted.
 *
 * T * R must fit in an int32_t, and a `max_tokens` of 0 allows that many. With no tokens, views may be left out. */
#ifndef MOEBLAS_OPS_H
#define MOEBLAS_OPS_H

#include "moeblas/core.h"

enum { MOEBLAS_MAX_EXPERTS = 4096, MOEBLAS_MAX_TOP_K = 255 };

/* How far activations may be rounded on their way through a product. */
typedef int32_t moeblas_precision;
enum {
    MOEBLAS_PRECISION_AUTO = 0, /* the device's fastest mode within the documented error bars */
    MOEBLAS_PRECISION_F32 = 1,
    /* E4M3 with a scale a row, for fp8, int4_g128 and MXFP4 weights; others as `auto`. Hopper only */
    MOEBLAS_PRECISION_FP8 = 2,
    /* int8 with a scale for each 32, for weights with integer codes. It is `auto` on all but some CUDA cards */
    MOEBLAS_PRECISION_INT8 = 3,
    MOEBLAS_PRECISION_BF16 = 4 /* `auto` on those other CUDA cards. Only there, and on a CPU with AMX */
};

/* With gate g, up u and limit L. Without a gate, the function is applied to the one product and has no u factor. */
typedef int32_t moeblas_activation;
enum {
    MOEBLAS_IDENTITY = 0,          /* g * u */
    MOEBLAS_SILU = 1,              /* silu(g) * u, which is SwiGLU */
    MOEBLAS_GELU = 2,              /* gelu(g) * u, with erf */
    MOEBLAS_GELU_TANH = 3,         /* gelu(g) * u, in the tanh form */
    MOEBLAS_RELU = 4,              /* max(g, 0) * u */
    MOEBLAS_RELU_SQUARED = 5,      /* max(g, 0)^2 * u */
    MOEBLAS_SILU_CLAMP_BEFORE = 6, /* silu(min(g, L)) * clamp(u, -L, L) */
    MOEBLAS_SILU_CLAMP_AFTER = 7,  /* min(silu(g), L) * clamp(u, -L, L) */
    MOEBLAS_SWIGLU_OAI = 8,        /* h * sigmoid(alpha * h) * (clamp(u, -L, L) + 1) with h = min(g, L): gpt-oss */
    MOEBLAS_SITU = 9               /* L * tanh(g / L) * sigmoid(g) * alpha * tanh(u / alpha): Kimi K3 */
};

typedef struct moeblas_plan moeblas_plan;

MOEBLAS_API void moeblas_plan_destroy(moeblas_plan* plan);
/* The workspace, in bytes, that serves every call of up to `tokens` tokens. It needs no alignment and no clearing. */
MOEBLAS_API moeblas_status moeblas_plan_workspace(const moeblas_plan* plan, int64_t tokens, int64_t* bytes);
/* The kernels that the plan chose, for people to read. Lives as long as the plan. */
MOEBLAS_API const char* moeblas_plan_kernels(const moeblas_plan* plan);

/* ---- gemm: y = alpha * x * transpose(weights) + bias + beta * y
 *
 * A `transposed` plan gives the backward pass on the same packed weights: y = alpha * x * weights + beta * y, where x
 * is [T][N] and y is [T][K]. It takes no bias. A device that has no such kernel returns MOEBLAS_UNSUPPORTED. */

typedef struct moeblas_gemm_desc {
    size_t struct_size;
    moeblas_type type;
    moeblas_precision precision;
    int64_t rows;    /* N */
    int64_t columns; /* K */
    int64_t max_tokens;
    int64_t transposed;
} moeblas_gemm_desc;

typedef struct moeblas_gemm_args {
    size_t struct_size;
    int64_t tokens;
    const moeblas_weights* weights; /* of one expert */
    moeblas_view x;                 /* [T][K] */
    moeblas_view y;                 /* [T][N] */
    moeblas_view bias;              /* f32 [N], optional */
    const float* alpha;             /* in host memory; NULL means 1. At 0, x and the weights are not read */
    float beta;                     /* at 0, y is not read */
} moeblas_gemm_args;

MOEBLAS_API moeblas_status moeblas_plan_gemm(moeblas_device* device, const moeblas_gemm_desc* desc,
                                             moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_gemm(const moeblas_plan* plan, const moeblas_gemm_args* args,
                                        moeblas_buffer workspace, moeblas_stream stream);

enum { MOEBLAS_MAX_GEMMS = 8 };

/* Several GEMMs of one input, such as attention's Q, K and V. The results have the bits of separate calls of
 * moeblas_gemm, but a device may convert x once and run the GEMMs side by side. All have the same `tokens` and `x`, and
 * no `y` overlaps another's operands. Both arrays have `count` entries. The workspace is the largest that any of the
 * plans needs. */
MOEBLAS_API moeblas_status moeblas_gemms(int64_t count, const moeblas_plan* const* plans,
                                         const moeblas_gemm_args* const* args, moeblas_buffer workspace,
                                         moeblas_stream stream);

/* ---- route: from logits to each token's experts and their weights
 *
 * Experts are ranked by score plus `selection_bias`, best first; with neither that bias nor groups, by logit, which is
 * the same order without rounding. Ties go to the lowest index. The weights are the unbiased scores: renormalized, then
 * times `scale`, then times `expert_scale`. A NaN logit ranks as minus infinity, so its token's ids are still valid,
 * but it makes all of that token's weights NaN. */

typedef int32_t moeblas_scoring;
enum {
    MOEBLAS_SOFTMAX = 0,
    MOEBLAS_SIGMOID = 1,
    MOEBLAS_SQRT_SOFTPLUS = 2,
    MOEBLAS_SOFTMAX_GROUP_MAX = 3, /* a softmax, and a group is ranked by its best expert alone: DeepSeek-V2 */
    MOEBLAS_SIGMOID_LOGIT_BIAS = 4 /* a sigmoid, and experts are ranked by logit plus `selection_bias`: Kolibri */
};

typedef struct moeblas_route_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    moeblas_scoring scoring;
    int32_t renormalize; /* nonzero: the chosen scores are divided by their sum, unless that is 0 */
    float scale;         /* 0 means 1 */
    int32_t groups;      /* above 1: experts form this many equal runs, each ranked by the sum of its best two... */
    int32_t groups_used; /* ...and only this many runs take part; 0 means all */
    int64_t max_tokens;
} moeblas_route_desc;

typedef struct moeblas_route_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_view logits;         /* [T][E] */
    moeblas_view selection_bias; /* f32 [E], optional */
    moeblas_view expert_scale;   /* f32 [E], optional */
    moeblas_view ids;            /* out: i32 [T][R] */
    moeblas_view weights;        /* out: f32 [T][R] */
} moeblas_route_args;

MOEBLAS_API moeblas_status moeblas_plan_route(moeblas_device* device, const moeblas_route_desc* desc,
                                              moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_route(const moeblas_plan* plan, const moeblas_route_args* args,
                                         moeblas_buffer workspace, moeblas_stream stream);

/* ---- sort: groups pairs by expert
 *
 * Expert e's positions, ascending, are positions[offsets[e]] up to positions[offsets[e + 1]]. Entries from
 * offsets[E] on are not written. */

typedef struct moeblas_sort_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    int64_t max_tokens;
} moeblas_sort_desc;

typedef struct moeblas_sort_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_view ids;        /* i32 [T][R] */
    moeblas_view expert_map; /* i32 [expert_map_size], optional: id i stands for expert_map[i], any other for none */
    int64_t expert_map_size;
    moeblas_view offsets;   /* out: i32 [E + 1] */
    moeblas_view positions; /* out: i32 [T * R] */
} moeblas_sort_args;

MOEBLAS_API moeblas_status moeblas_plan_sort(moeblas_device* device, const moeblas_sort_desc* desc,
                                             moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_sort(const moeblas_plan* plan, const moeblas_sort_args* args,
                                        moeblas_buffer workspace, moeblas_stream stream);

/* ---- moe_gemm: one product for each sorted pair, with that pair's expert
 *
 * z = activation(x * gate + gate_bias, x * weights + bias), or activation(x * weights + bias) without a gate.
 * Without `combine`, z goes to the pair's row of y, and the rows of absent pairs are not touched.
 * With it, y[t] = addend[t] + the sum over t's slots of routing_weights[t][s] * z: in f32, in slot order. */

typedef struct moeblas_moe_gemm_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    int64_t rows;    /* N, of the gate and of the weights each */
    int64_t columns; /* K */
    int64_t max_tokens;
    moeblas_type type;
    int32_t gated;
    moeblas_type gate_type;
    moeblas_activation activation;
    float limit;            /* L; 0 means none, or 7 for MOEBLAS_SWIGLU_OAI */
    float alpha;            /* 0 means 1.702 for MOEBLAS_SWIGLU_OAI, and no limit for MOEBLAS_SITU */
    int32_t input_per_pair; /* nonzero: x has a row for each pair, not for each token */
    int32_t combine;        /* nonzero: y has a row for each token, not for each pair */
    moeblas_precision precision;
    /* Nonzero: as in gemm, x has N columns and y has K. It takes no activation or bias. On CUDA it can be `gated`, if
     * the gate has the same type and N is a multiple of 8. Then x has 2 * N columns, the gate's first, there are no
     * scales, and z is the sum of both products. */
    int64_t transposed;
    /* Nonzero: x is always bf16, with rows that start at multiples of 16 bytes, and z may be rounded to bf16 before it
     * is combined. On CUDA that saves most of the workspace. Not for the f32 precision. */
    int64_t bf16_rows;
} moeblas_moe_gemm_desc;

typedef struct moeblas_moe_gemm_args {
    size_t struct_size;
    int64_t tokens;
    const moeblas_weights* weights;
    const moeblas_weights* gate;
    moeblas_view bias;            /* f32 [E][N], optional */
    moeblas_view gate_bias;       /* f32 [E][N], optional */
    moeblas_view offsets;         /* as moeblas_sort writes them */
    moeblas_view positions;       /* as moeblas_sort writes them */
    moeblas_view x;               /* [T][K] or [T * R][K] */
    moeblas_view routing_weights; /* with `combine`: f32 [T][R]; left out, all are 1 */
    moeblas_view addend;          /* with `combine`: [T][N], optional; may be y */
    moeblas_view y;               /* [T * R][N] or [T][N] */
    moeblas_view scales;          /* f32 [E], optional: multiplies an expert's product, before its bias */
    moeblas_view gate_scales;     /* likewise */
} moeblas_moe_gemm_args;

MOEBLAS_API moeblas_status moeblas_plan_moe_gemm(moeblas_device* device, const moeblas_moe_gemm_desc* desc,
                                                 moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_moe_gemm(const moeblas_plan* plan, const moeblas_moe_gemm_args* args,
                                            moeblas_buffer workspace, moeblas_stream stream);

/* ---- moe: sort, gate and up, activation, down and combine in one call
 *
 * y[t] = addend[t] + the sum over t's slots of routing_weights[t][s] * expert(ids[t][s], x[t]): in f32, in slot order.
 * layer.h adds the router and a shared expert. */

typedef struct moeblas_moe_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    int64_t hidden; /* H: the width of x and y */
    int64_t width;  /* I: the width inside an expert */
    int64_t max_tokens;
    moeblas_type gate_type;
    moeblas_type up_type;
    moeblas_type down_type;
    int32_t ungated; /* nonzero: the experts have no gate */
    moeblas_activation activation;
    float limit;             /* as in moeblas_moe_gemm_desc */
    float alpha;             /* as in moeblas_moe_gemm_desc */
    int32_t weight_on_input; /* nonzero: the routing weight scales the expert's input, not its output (Llama 4) */
    moeblas_precision precision;
    int64_t reordered; /* nonzero: calls give the order of gate's and up's columns (GPTQ's act-order) */
} moeblas_moe_desc;

typedef struct moeblas_moe_args {
    size_t struct_size;
    int64_t tokens;
    const moeblas_weights* gate; /* [E][I][H] */
    const moeblas_weights* up;   /* [E][I][H] */
    const moeblas_weights* down; /* [E][H][I] */
    moeblas_view gate_bias;      /* f32 [E][I], optional */
    moeblas_view up_bias;        /* f32 [E][I], optional */
    moeblas_view down_bias;      /* f32 [E][H], optional */
    moeblas_view x;              /* [T][H] */
    moeblas_view ids;            /* i32 [T][R]; may be left out when E and R are 1, for a dense block */
    moeblas_view expert_map;     /* as in moeblas_sort_args */
    int64_t expert_map_size;
    moeblas_view routing_weights; /* f32 [T][R]; left out, all are 1 */
    moeblas_view addend;          /* [T][H], optional: a residual, or other devices' experts; may be x or y */
    moeblas_view y;               /* [T][H]; may be x */
    moeblas_view gate_scales;     /* f32 [E], optional: multiplies an expert's product, before its bias */
    moeblas_view up_scales;       /* likewise */
    moeblas_view down_scales;     /* likewise */
    /* With `reordered`, i32 [E][H]: column k of expert e multiplies x[order[e][k]], or 0 if that is no column of x.
     * Passing the same view twice saves a gather. To reorder down's columns, reorder the rows of gate and up. */
    moeblas_view gate_order;
    moeblas_view up_order;
} moeblas_moe_args;

MOEBLAS_API moeblas_status moeblas_plan_moe(moeblas_device* device, const moeblas_moe_desc* desc, moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_moe(const moeblas_plan* plan, const moeblas_moe_args* args, moeblas_buffer workspace,
                                       moeblas_stream stream);

#endif
