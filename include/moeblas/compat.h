/* Three existing kernels' operations, on those kernels' own buffers: a dense GEMM on a Q8_0 stream, a grouped GEMM of
 * Q4_0 planes by Q8_1 planes, and Composable Kernel's scaled MoE GEMM.
 * docs/guide/compat.md gives every layout in full.
 *
 * These are plans and hot calls as in ops.h, with its letters. Operands are read in place, in device memory. Each is a
 * moeblas_buffer, whose size is checked, and is aligned to its element. Strides count elements, and 0 means no gap.
 * Products hold the error bar of MOEBLAS_PRECISION_F32 unless `auto_precision` asks for MOEBLAS_PRECISION_AUTO.
 *
 * A row of a routing table is padding if it names no pair of the call, or if its block's expert is outside [0, E).
 * Padding may stand anywhere. If several rows name one pair, only the last counts. */
#ifndef MOEBLAS_COMPAT_H
#define MOEBLAS_COMPAT_H

#include "moeblas/ops.h"

/* ---- q8_gemm: C = alpha * op(A) * op(B) + beta * C, with A and C in f32, and all three row-major */

typedef struct moeblas_q8_gemm_desc {
    size_t struct_size;
    int64_t n, k;        /* either may be 0 */
    int64_t max_tokens;  /* the largest M */
    int64_t ldb;         /* need not be a multiple of 32: blocks then straddle rows */
    int32_t transpose_a; /* nonzero: A is [K][M], not [M][K] */
    int32_t transpose_b; /* nonzero: B is [N][K], as a GGUF linear layer is, not [K][N] */
    int32_t packed;      /* nonzero: B is packed from a Q8_0 [N][K] tensor. Needs `transpose_b` */
    int32_t auto_precision;
} moeblas_q8_gemm_desc;

typedef struct moeblas_q8_gemm_args {
    size_t struct_size;
    int64_t tokens; /* M */
    moeblas_buffer a;
    int64_t lda;
    moeblas_buffer b;               /* one stream of 34-byte blocks, aligned to 2 bytes */
    const moeblas_weights* weights; /* in the place of `b`, if the plan is `packed` */
    moeblas_buffer c;
    int64_t ldc;
    const float* alpha; /* in host memory; NULL means 1. At 0, A and B are not read */
    float beta;         /* at 0, C is not read */
} moeblas_q8_gemm_args;

MOEBLAS_API moeblas_status moeblas_plan_q8_gemm(moeblas_device* device, const moeblas_q8_gemm_desc* desc,
                                                moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_q8_gemm(const moeblas_plan* plan, const moeblas_q8_gemm_args* args,
                                           moeblas_buffer workspace, moeblas_stream stream);

/* ---- Q4_0 as two planes, in host memory
 *
 * `scales` is f16 [E][K / 32][N]. `codes` is u32 [E][K / 8][N], with column k in bits 4 * (k % 8) and up. */

MOEBLAS_API moeblas_status moeblas_q4_0_to_planes(const moeblas_tensor* tensor, uint16_t* scales, uint32_t* codes);
/* Writes [experts][rows][columns / 32] blocks of 18 bytes. */
MOEBLAS_API moeblas_status moeblas_q4_0_from_planes(int64_t experts, int64_t rows, int64_t columns,
                                                    const uint16_t* scales, const uint32_t* codes, void* blocks);

/* ---- sort_tiles: groups pairs into tiles of 32 rows, by ascending expert and then position */

enum { MOEBLAS_TILE_ROWS = 32 };

typedef struct moeblas_tile_tables {
    moeblas_buffer positions; /* u32 [capacity][32]; padding is written as 0xFFFFFFFF */
    moeblas_buffer experts;   /* u16 [capacity] */
    moeblas_buffer count;     /* i32 [1]: the tiles in use. The host never reads it */
    int64_t capacity;         /* in tiles; 0 means T * R / 32 + E, which always suffices */
} moeblas_tile_tables;

typedef struct moeblas_sort_tiles_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_view ids;           /* i32 [T][R] */
    moeblas_tile_tables tables; /* out. Tiles from the count on are not written */
} moeblas_sort_tiles_args;

MOEBLAS_API moeblas_status moeblas_plan_sort_tiles(moeblas_device* device, const moeblas_sort_desc* desc,
                                                   moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_sort_tiles(const moeblas_plan* plan, const moeblas_sort_tiles_args* args,
                                              moeblas_buffer workspace, moeblas_stream stream);

/* ---- quantize_q8_1 and grouped_gemm, which share a desc
 *
 * y[position][n] = the sum over blocks of the weights' scale * (`scales` * (their codes . `codes`) - 8 * `sums`) */

/* Each has a row for every row of the tile tables' capacity. */
typedef struct moeblas_q8_1_planes {
    moeblas_buffer codes;  /* i8 [rows][K], aligned to 16 bytes */
    moeblas_buffer scales; /* f16 [rows][K / 32] */
    moeblas_buffer sums;   /* f16 [rows][K / 32]: the scale times the sum of the codes. Used as given */
} moeblas_q8_1_planes;

typedef struct moeblas_grouped_gemm_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    int64_t n, k; /* K is a multiple of 32 */
    int64_t max_tokens;
    int32_t input_per_pair; /* nonzero: the quantizer's x has a row for each pair, not for each token */
    int32_t packed;         /* nonzero: the weights are packed from a Q4_0 [E][N][K] tensor */
} moeblas_grouped_gemm_desc;

typedef struct moeblas_quantize_q8_1_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_tile_tables tables; /* its `experts` is not read */
    moeblas_view x;             /* [T][K] or [T * R][K] */
    moeblas_q8_1_planes planes; /* out, for the tiles in use. Padding rows are zero */
} moeblas_quantize_q8_1_args;

typedef struct moeblas_grouped_gemm_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_tile_tables tables;
    moeblas_q8_1_planes planes;
    moeblas_buffer weight_scales;   /* as moeblas_q4_0_to_planes writes them */
    moeblas_buffer weight_codes;    /* likewise */
    const moeblas_weights* weights; /* in the place of those two, if the plan is `packed` */
    moeblas_buffer y;               /* f32 [T * R][N]. Rows that the tables do not name are not touched */
} moeblas_grouped_gemm_args;

MOEBLAS_API moeblas_status moeblas_plan_quantize_q8_1(moeblas_device* device, const moeblas_grouped_gemm_desc* desc,
                                                      moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_quantize_q8_1(const moeblas_plan* plan, const moeblas_quantize_q8_1_args* args,
                                                 moeblas_buffer workspace, moeblas_stream stream);

MOEBLAS_API moeblas_status moeblas_plan_grouped_gemm(moeblas_device* device, const moeblas_grouped_gemm_desc* desc,
                                                     moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_grouped_gemm(const moeblas_plan* plan, const moeblas_grouped_gemm_args* args,
                                                moeblas_buffer workspace, moeblas_stream stream);

/* ---- sort_blocks: groups pairs into blocks of U rows, by ascending expert and then position. T is below 2^24 */

typedef struct moeblas_block_tables {
    moeblas_buffer sorted;  /* u32 [capacity]: token + (slot << 24); padding is written as T + (R << 24) */
    moeblas_buffer weights; /* f32 [capacity]: 0 for padding. Optional; left out of a product, all are 1 */
    moeblas_buffer experts; /* i32 [ceil(capacity / U)] */
    moeblas_buffer count;   /* i32 [1]: the rows in use, padding included. The host never reads it */
    int64_t capacity;       /* M, in rows; 0 means T * R + E * (U - 1), which always suffices */
} moeblas_block_tables;

typedef struct moeblas_sort_blocks_desc {
    size_t struct_size;
    int32_t experts;
    int32_t top_k;
    int64_t max_tokens;
    int32_t block_rows; /* U, from 1 to 4096 */
    int32_t pad_unused; /* nonzero: each unused expert gets a block of padding, if the capacity holds them all */
} moeblas_sort_blocks_desc;

typedef struct moeblas_sort_blocks_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_view ids;             /* i32 [T][R] */
    moeblas_view routing_weights; /* f32 [T][R]; left out, all are 1 */
    moeblas_block_tables tables;  /* out. Rows from the count on are not written */
    moeblas_buffer clear;         /* optional: set to zero, as the C of MOEBLAS_DOWN needs. Whole 2-byte elements */
} moeblas_sort_blocks_args;

MOEBLAS_API moeblas_status moeblas_plan_sort_blocks(moeblas_device* device, const moeblas_sort_blocks_desc* desc,
                                                    moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_sort_blocks(const moeblas_plan* plan, const moeblas_sort_blocks_args* args,
                                               moeblas_buffer workspace, moeblas_stream stream);

/* ---- scaled_gemm: z(n) = the sum over k of A(g, k) * its scale * B(e, k, n) * its scale, plus bias[e][n] */

typedef int32_t moeblas_scaled_kind;
enum {
    MOEBLAS_GATE_ONLY = 0, /* g = t;        C[position][n] = activation(z(n)), with no u factor */
    MOEBLAS_GATE_UP = 1,   /* g = t;        C[position][n] = activation(z(n), z(n + N / 2)), for n < N / 2 */
    MOEBLAS_DOWN = 2       /* g = position; C[t][n] += weight * z(n): in f32, in slot order, rounded once */
};

/* One more moeblas_activation, for scaled_gemm alone: g, whatever u is. */
enum { MOEBLAS_GATE_AS_IS = -1 };

typedef int32_t moeblas_encoding;
enum {
    MOEBLAS_ENCODING_F32 = 0,
    MOEBLAS_ENCODING_F16 = 1,
    MOEBLAS_ENCODING_BF16 = 2,
    MOEBLAS_ENCODING_INT8 = 3,
    MOEBLAS_ENCODING_E4M3_OCP = 4,
    MOEBLAS_ENCODING_E4M3_FNUZ = 5,
    MOEBLAS_ENCODING_E5M2_OCP = 6,
    MOEBLAS_ENCODING_E5M2_FNUZ = 7,
    /* Two to a byte. K must be the contiguous index, and the strides even. */
    MOEBLAS_ENCODING_UINT4_LESS_8_HIGH_FIRST = 8, /* pk_int4: nibble - 8, with even k in the high nibble */
    MOEBLAS_ENCODING_E2M1_LOW_FIRST = 9           /* pk_fp4: even k in the low nibble */
};

typedef int32_t moeblas_major;
enum { MOEBLAS_ROW_MAJOR = 0, MOEBLAS_COLUMN_MAJOR = 1 };

/* For `scale_span`: one scale covers all rows of A, or all columns of an expert. */
enum { MOEBLAS_SPAN_ALL = 0x7fffffff };

typedef struct moeblas_scaled_operand {
    moeblas_encoding encoding;
    moeblas_major major; /* of A as (g, k) and of B as (k, n), so an [E][N][K] tensor is column-major */
    int32_t scale_span;  /* gm rows of A, or gn columns of B, share a scale; 0 means no scales */
    int32_t scale_depth; /* and so do gk values of k; 0 means K */
} moeblas_scaled_operand;

/* f32 scales: that of (e, i, k) is at e * expert_stride + i / scale_span * span_stride + k / scale_depth *
 * depth_stride. With all three strides 0, they are Composable Kernel's: [E][ceil(K / gk)][ceil(N / gn)] for B, and
 * [ceil(K / gk)][ceil(M / gm)] for A, where M is the tables' capacity. */
typedef struct moeblas_scale_table {
    moeblas_buffer values;
    int64_t expert_stride, span_stride, depth_stride;
} moeblas_scale_table;

typedef struct moeblas_scaled_gemm_desc {
    size_t struct_size;
    moeblas_scaled_kind kind;
    int32_t experts;
    int32_t top_k;
    int32_t block_rows; /* U */
    int64_t n, k;       /* N counts gate and up together */
    int64_t max_tokens;
    moeblas_scaled_operand a, b;
    int64_t stride_b;
    int64_t stride_e;    /* from one expert of B to the next; 0 means N * K, which needs rows with no gaps */
    moeblas_type c_type; /* f32, f16 or bf16 */
    moeblas_major c_major;
    moeblas_activation activation; /* MOEBLAS_DOWN has none: leave it at 0 */
    float limit;                   /* as in moeblas_moe_gemm_desc */
    float alpha;                   /* as in moeblas_moe_gemm_desc */
    int32_t auto_precision;
    int32_t packed; /* nonzero: B is packed from tensors of `packed_type`, with their own scales, and `b` is unused */
    moeblas_type packed_type;
} moeblas_scaled_gemm_desc;

typedef struct moeblas_scaled_gemm_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_block_tables tables;
    moeblas_buffer a;
    int64_t stride_a;
    moeblas_scale_table a_scales;
    moeblas_buffer b;
    moeblas_scale_table b_scales;
    const moeblas_weights* weights; /* if the plan is `packed`: [E][N][K], or for MOEBLAS_GATE_UP, up alone... */
    const moeblas_weights* gate;    /* ...with this, each [E][N / 2][K] */
    moeblas_buffer bias;            /* f32 [E][N], optional */
    moeblas_buffer c;               /* rows that the tables do not name are not touched */
    int64_t stride_c;
} moeblas_scaled_gemm_args;

MOEBLAS_API moeblas_status moeblas_plan_scaled_gemm(moeblas_device* device, const moeblas_scaled_gemm_desc* desc,
                                                    moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_scaled_gemm(const moeblas_plan* plan, const moeblas_scaled_gemm_args* args,
                                               moeblas_buffer workspace, moeblas_stream stream);

/* ---- The oracle, as in reference.h
 *
 * Each takes a call's desc and args, with every buffer in host memory and B in place. It leaves the output alone, and
 * writes what the call would turn it into to `result`: all rows, row-major, with no gaps. */

MOEBLAS_API moeblas_status moeblas_reference_q8_gemm(const moeblas_q8_gemm_desc* desc, const moeblas_q8_gemm_args* args,
                                                     double* result);
MOEBLAS_API moeblas_status moeblas_reference_grouped_gemm(const moeblas_grouped_gemm_desc* desc,
                                                          const moeblas_grouped_gemm_args* args, double* result);
MOEBLAS_API moeblas_status moeblas_reference_scaled_gemm(const moeblas_scaled_gemm_desc* desc,
                                                         const moeblas_scaled_gemm_args* args, double* result);

#endif
