/* One product on an application's own OpenCL queue and buffer. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <moeblas/moeblas.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 2, COLUMNS = 32, MOST_PLATFORMS = 16, NO_DEVICE = 77 };

static void check(moeblas_status status) {
    if (status == MOEBLAS_OK) return;
    fprintf(stderr, "%s\n", moeblas_last_error());
    exit(EXIT_FAILURE);
}

static void check_opencl(cl_int result) {
    if (result == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL failed with %d\n", result);
    exit(EXIT_FAILURE);
}

static cl_device_id find_device(cl_device_type type) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint count = 0;
    if (clGetPlatformIDs(MOST_PLATFORMS, platforms, &count) != CL_SUCCESS) return NULL;
    for (cl_uint i = 0; i < count && i < MOST_PLATFORMS; ++i) {
        cl_device_id id;
        if (clGetDeviceIDs(platforms[i], type, 1, &id, NULL) == CL_SUCCESS) return id;
    }
    return NULL;
}

int main(void) {
    cl_device_id id = find_device(CL_DEVICE_TYPE_GPU);
    if (id == NULL) id = find_device(CL_DEVICE_TYPE_ALL);
    if (id == NULL) {
        puts("There is no OpenCL device.");
        return NO_DEVICE;
    }
    cl_int result;
    cl_context context = clCreateContext(NULL, 1, &id, NULL, NULL, &result);
    check_opencl(result);
    cl_command_queue queue = clCreateCommandQueue(context, id, 0, &result);
    check_opencl(result);

    /* One row of Q8_0 weights that are all 3, and inputs of 127 and of 254. */
    struct {
        uint16_t scale;
        int8_t codes[COLUMNS];
    } block = {0x3c00};
    float x[TOKENS][COLUMNS];
    float y[TOKENS];
    for (int k = 0; k < COLUMNS; ++k) {
        block.codes[k] = 3;
        x[0][k] = 127;
        x[1][k] = 254;
    }

    /* Once: adopt the queue, pack the weights and plan. */
    moeblas_device* device;
    moeblas_weights* weights;
    moeblas_plan* plan;
    int64_t workspace_bytes;
    check(moeblas_device_adopt_opencl(queue, NULL, &device));
    check(moeblas_weights_create(device, &(moeblas_tensor){sizeof(moeblas_tensor), MOEBLAS_Q8_0, 1, 1, COLUMNS, &block},
                                 NULL, &weights));
    check(moeblas_plan_gemm(
        device, &(moeblas_gemm_desc){sizeof(moeblas_gemm_desc), MOEBLAS_Q8_0, .rows = 1, .columns = COLUMNS}, &plan));
    check(moeblas_plan_workspace(plan, TOKENS, &workspace_bytes));

    /* One buffer holds x, y and the workspace. The hot call takes its place in the queue, between our own copies. */
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof x + sizeof y + workspace_bytes, NULL, &result);
    check_opencl(result);
    check_opencl(clEnqueueWriteBuffer(queue, buffer, CL_FALSE, 0, sizeof x, x, 0, NULL, NULL));
    const moeblas_gemm_args args = {sizeof args, TOKENS, weights, .x = {buffer, MOEBLAS_F32},
                                    .y = {buffer, MOEBLAS_F32, .offset = sizeof x}};
    check(moeblas_gemm(plan, &args, (moeblas_buffer){buffer, sizeof x + sizeof y, workspace_bytes}, queue));
    check_opencl(clEnqueueReadBuffer(queue, buffer, CL_TRUE, sizeof x, sizeof y, y, 0, NULL, NULL));
    printf("%g %g\n", y[0], y[1]);

    moeblas_plan_destroy(plan);
    moeblas_weights_destroy(weights);
    moeblas_device_close(device);
    clReleaseMemObject(buffer);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
    return (int)(y[0] + 0.5F) == 3 * 127 * COLUMNS && (int)(y[1] + 0.5F) == 3 * 254 * COLUMNS ? EXIT_SUCCESS
                                                                                              : EXIT_FAILURE;
}
