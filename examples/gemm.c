/* One product with Q8_0 weights, in C, on the device named by the first argument: cpu (the default) or cuda. */
#include <math.h>
#include <moeblas/moeblas.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 2, ROWS = 3, COLUMNS = 32 };

/* A block of a GGUF file's Q8_0: 32 weights, each scale * code. */
typedef struct {
    uint16_t scale; /* f16 */
    int8_t codes[32];
} Block;

static void check(moeblas_status status) {
    if (status == MOEBLAS_OK) return;
    fprintf(stderr, "%s\n", moeblas_last_error());
    exit(EXIT_FAILURE);
}

int main(int argc, char** argv) {
    /* Every weight of row n is n + 1, and every input of token t is t + 1. */
    Block blocks[ROWS];
    float x[TOKENS][COLUMNS];
    for (int k = 0; k < COLUMNS; ++k) {
        for (int n = 0; n < ROWS; ++n) {
            blocks[n].scale = 0x3800; /* 0.5 */
            blocks[n].codes[k] = (int8_t)(2 * (n + 1));
        }
        for (int t = 0; t < TOKENS; ++t) x[t][k] = (float)(t + 1);
    }

    /* Once: open a device, pack the weights, plan, and allocate. */
    moeblas_device* device;
    check(moeblas_device_open(argc > 1 ? argv[1] : "cpu", NULL, &device));

    const moeblas_tensor tensor = {
        .struct_size = sizeof tensor, .type = MOEBLAS_Q8_0, .rows = ROWS, .columns = COLUMNS, .data = blocks};
    moeblas_weights* weights;
    check(moeblas_weights_create(device, &tensor, NULL, &weights));

    const moeblas_gemm_desc desc = {
        .struct_size = sizeof desc, .type = MOEBLAS_Q8_0, .rows = ROWS, .columns = COLUMNS, .max_tokens = TOKENS};
    moeblas_plan* plan;
    check(moeblas_plan_gemm(device, &desc, &plan));

    float y[TOKENS][ROWS];
    int64_t workspace_bytes;
    moeblas_buffer workspace, input, output;
    check(moeblas_plan_workspace(plan, TOKENS, &workspace_bytes));
    check(moeblas_buffer_allocate(device, workspace_bytes, &workspace));
    check(moeblas_buffer_allocate(device, sizeof x, &input));
    check(moeblas_buffer_allocate(device, sizeof y, &output));

    /* For each batch. On the CPU, the views could point straight at x and y. */
    const moeblas_gemm_args args = {.struct_size = sizeof args,
                                    .tokens = TOKENS,
                                    .weights = weights,
                                    .x = {input.data, MOEBLAS_F32},
                                    .y = {output.data, MOEBLAS_F32}};
    check(moeblas_buffer_write(device, input, x, sizeof x));
    check(moeblas_gemm(plan, &args, workspace, NULL));
    check(moeblas_buffer_read(device, output, y, sizeof y));

    int wrong = 0;
    for (int t = 0; t < TOKENS; ++t) {
        for (int n = 0; n < ROWS; ++n) {
            printf("%g%c", y[t][n], n + 1 < ROWS ? ' ' : '\n');
            wrong += !(fabsf(y[t][n] - (float)(COLUMNS * (t + 1) * (n + 1))) < 0.01F);
        }
    }

    moeblas_buffer_free(device, output);
    moeblas_buffer_free(device, input);
    moeblas_buffer_free(device, workspace);
    moeblas_plan_destroy(plan);
    moeblas_weights_destroy(weights);
    moeblas_device_close(device);
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
