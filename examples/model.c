/* From a model file to a running MoE layer, in C. It takes one token through a layer, and prints the result.
 *
 *     example_model MODEL LAYER [DEVICE]
 */
#include <moeblas/moeblas.h>
#include <stdio.h>
#include <stdlib.h>

static void check(moeblas_status status) {
    if (status == MOEBLAS_OK) return;
    fprintf(stderr, "%s\n", moeblas_last_error());
    exit(EXIT_FAILURE);
}

int main(int argc, char** argv) {
    if (argc < 3) {
        fputs("usage: example_model MODEL LAYER [DEVICE]\n", stderr);
        return EXIT_FAILURE;
    }
    moeblas_device* device;
    check(moeblas_device_open(argc > 3 ? argv[3] : "cpu", NULL, &device));

    /* Once: read the layer's recipe, and pack it for the device. After that, the model is not needed. */
    moeblas_model* model;
    moeblas_layer_desc recipe = {.struct_size = sizeof recipe};
    moeblas_layer* layer;
    check(moeblas_model_open(argv[1], &model));
    check(moeblas_model_layer(model, atoi(argv[2]), &recipe));
    check(moeblas_layer_create(device, &recipe, NULL, &layer));
    const int64_t hidden = recipe.experts->up->columns;
    moeblas_model_close(model);

    const int64_t bytes = hidden * (int64_t)sizeof(float);
    int64_t workspace_bytes;
    moeblas_buffer workspace, states;
    check(moeblas_layer_workspace(layer, 1, &workspace_bytes));
    check(moeblas_buffer_allocate(device, workspace_bytes, &workspace));
    check(moeblas_buffer_allocate(device, bytes, &states));

    /* For each batch. An engine would have the normalized hidden states here, and add the result to its residual. */
    float* token = malloc((size_t)bytes);
    if (token == NULL) return EXIT_FAILURE;
    for (int64_t k = 0; k < hidden; ++k) token[k] = (float)(k % 7 - 3);
    const moeblas_view in_place = {states.data, MOEBLAS_F32};
    const moeblas_layer_args args = {.struct_size = sizeof args, .tokens = 1, .x = in_place, .y = in_place};
    check(moeblas_buffer_write(device, states, token, bytes));
    check(moeblas_layer_run(layer, &args, workspace, NULL));
    check(moeblas_buffer_read(device, states, token, bytes));
    for (int64_t k = 0; k < hidden; ++k) printf("%g\n", token[k]);

    free(token);
    moeblas_buffer_free(device, states);
    moeblas_buffer_free(device, workspace);
    moeblas_layer_destroy(layer);
    moeblas_device_close(device);
    return EXIT_SUCCESS;
}
