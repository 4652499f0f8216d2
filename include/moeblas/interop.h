/* Running on an application's own Vulkan or OpenCL device, on its OpenMP team, or in its CUDA memory and streams.
 * Handles are passed as void*, so this header needs none of those APIs'.
 *
 *                                  Vulkan                            OpenCL
 *   `data` of a buffer or a view   a VkBuffer                        a cl_mem
 *   a moeblas_stream               a VkCommandBuffer in recording    a cl_command_queue that runs in order
 *
 * A view's `offset` may be any multiple of its element's size. */
#ifndef MOEBLAS_INTEROP_H
#define MOEBLAS_INTEROP_H

#include "moeblas/core.h"
#include "moeblas/measure.h"
#include "moeblas/ops.h"

/* The features that a VkDevice was created with. Each tier needs those of the tiers before it too. */
typedef int32_t moeblas_vulkan_tier;
enum {
    /* Vulkan 1.2: shaderInt64, storageBuffer16BitAccess, bufferDeviceAddress */
    MOEBLAS_VULKAN_PLAIN = 0,
    /* Vulkan 1.3: shaderIntegerDotProduct */
    MOEBLAS_VULKAN_DOT = 1,
    /* shaderInt8, vulkanMemoryModel, vulkanMemoryModelDeviceScope, subgroupSizeControl, computeFullSubgroups,
     * maintenance4, and cooperativeMatrix of VK_KHR_cooperative_matrix */
    MOEBLAS_VULKAN_MATRIX = 2
};

typedef struct moeblas_vulkan_context {
    size_t struct_size;
    void* instance;
    void* physical_device;
    void* device;
    /* Set-up calls, and calls on the NULL stream, submit to this queue: do not use it on another thread meanwhile. */
    void* queue;
    uint32_t queue_family;
    moeblas_vulkan_tier tier;             /* the library takes the best that it can run, up to this one */
    void (*get_instance_proc_addr)(void); /* your vkGetInstanceProcAddr; NULL takes that of the system's loader */
} moeblas_vulkan_context;

/* The handles must outlive the device and all that is made from it. `options` may be NULL.
 *
 * Buffers need VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT, and an address that is a multiple of 16. A hot call records
 * compute dispatches, each after a barrier on earlier compute shaders, and changes the bound compute pipeline and push
 * constants. Barriers to and from other stages, and to your own later dispatches, are yours to record. */
MOEBLAS_API moeblas_status moeblas_device_adopt_vulkan(const moeblas_vulkan_context* context,
                                                       const moeblas_device_options* options, moeblas_device** device);

/* `queue` is a cl_command_queue that runs in order. It names the context and the device, is retained, and becomes the
 * NULL stream. `options` may be NULL. */
MOEBLAS_API moeblas_status moeblas_device_adopt_opencl(void* queue, const moeblas_device_options* options,
                                                       moeblas_device** device);

/* A pool of `count` threads, to pass as the CPU's stream, that runs on the OpenMP team of a loaded shared object, such
 * as "libtorch_cpu.so". "" names the executable. The NULL stream already does that if the executable, or an object that
 * links this library, links OpenMP.
 *
 * Both run on the library's own threads instead if there is no such team, in a forked child, inside a parallel region,
 * for more threads than OpenMP's current count, and while the team is short of cores. */
MOEBLAS_API moeblas_status moeblas_openmp_threads_create(const char* object, int32_t count, moeblas_threads** threads);
MOEBLAS_API void moeblas_openmp_threads_destroy(moeblas_threads* threads);

/* ---- CUDA only: weights in the application's memory */

enum { MOEBLAS_WEIGHTS_ALIGNMENT = 128 };

/* The memory that the tensor takes once it is packed. Its `data` is not read, and may be NULL. */
MOEBLAS_API moeblas_status moeblas_weights_size(moeblas_device* device, const moeblas_tensor* tensor, int64_t* bytes);
/* As moeblas_weights_create, but packs into `memory`, which has at least that size, is aligned as above, and stays
 * unchanged for as long as the weights are used. */
MOEBLAS_API moeblas_status moeblas_weights_create_in(moeblas_device* device, const moeblas_tensor* tensor,
                                                     moeblas_buffer memory, moeblas_weights** weights);

/* ---- CUDA only: a router whose matrix is plain floats in the application's memory
 *
 * It is moeblas_route of x * transpose(matrix) + bias, with a layer's kernels and its logits in f32. */

typedef struct moeblas_router_desc {
    size_t struct_size;
    const moeblas_route_desc* routing; /* its max_tokens is ignored */
    int64_t hidden;                    /* H, a multiple of 8 */
    int64_t max_tokens;
} moeblas_router_desc;

typedef struct moeblas_router_args {
    size_t struct_size;
    int64_t tokens;
    moeblas_view x; /* [T][H] */
    /* f32 or bf16 [E][H], with rows aligned to 16 bytes. Like packed weights, it is read before earlier kernels have
     * ended, so wait for whatever writes it. */
    moeblas_view matrix;
    moeblas_view bias; /* f32 [E], optional */
    /* As in moeblas_route_args. */
    moeblas_view selection_bias;
    moeblas_view expert_scale;
    moeblas_view ids;
    moeblas_view weights;
} moeblas_router_args;

MOEBLAS_API moeblas_status moeblas_plan_router(moeblas_device* device, const moeblas_router_desc* desc,
                                               moeblas_plan** plan);
MOEBLAS_API moeblas_status moeblas_router(const moeblas_plan* plan, const moeblas_router_args* args,
                                          moeblas_buffer workspace, moeblas_stream stream);

/* ---- CUDA only: graphs, for a caller that does not link CUDA itself */

typedef struct moeblas_graph moeblas_graph;

/* Records, and does not run, all that `work` puts on `stream`: hot calls, and other libraries' launches too. The work
 * must not wait for the stream, which must not be NULL. */
MOEBLAS_API moeblas_status moeblas_graph_capture(moeblas_device* device, moeblas_work work, void* data,
                                                 moeblas_stream stream, moeblas_graph** graph);
/* A hot call. The memory that the recorded calls use must still be there. */
MOEBLAS_API moeblas_status moeblas_graph_launch(const moeblas_graph* graph, moeblas_stream stream);
MOEBLAS_API void moeblas_graph_destroy(moeblas_graph* graph);

#endif
