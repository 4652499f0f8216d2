/* Errors, types, devices, memory and weights.
 *
 * A struct that starts with `struct_size` only ever grows. Zero it, set `struct_size` to its sizeof, and fill in
 * what you need: zero is the default of every field. */
#ifndef MOEBLAS_CORE_H
#define MOEBLAS_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define MOEBLAS_VISIBLE __attribute__((visibility("default")))
#else
#define MOEBLAS_VISIBLE
#endif
#ifdef __cplusplus
#define MOEBLAS_API extern "C" MOEBLAS_VISIBLE
#else
#define MOEBLAS_API MOEBLAS_VISIBLE
#endif

/* "major.minor.patch" */
MOEBLAS_API const char* moeblas_version(void);

/* ---- Errors */

typedef int32_t moeblas_status;
enum {
    MOEBLAS_OK = 0,
    MOEBLAS_INVALID_ARGUMENT = 1,
    MOEBLAS_UNSUPPORTED = 2, /* well formed, but beyond this build or device */
    MOEBLAS_NO_DEVICE = 3,
    MOEBLAS_OUT_OF_MEMORY = 4,
    MOEBLAS_DEVICE_ERROR = 5,
    MOEBLAS_BAD_FILE = 6,
    MOEBLAS_INTERNAL_ERROR = 7,
    MOEBLAS_INTERRUPTED = 8 /* by the check below */
};

/* Why this thread's last failed call failed. Valid until its next failure. */
MOEBLAS_API const char* moeblas_last_error(void);

/* Lets a program stop this thread's long set-up calls, such as quantizing or loading a layer. They call `check` on this
 * thread, often, and once it returns nonzero they fail with MOEBLAS_INTERRUPTED and leave their output incomplete. Hot
 * calls never ask. A NULL `check` removes it. */
typedef int32_t (*moeblas_interrupt_check)(void* data);
MOEBLAS_API void moeblas_set_interrupt_check(moeblas_interrupt_check check, void* data);

/* ---- Types */

/* A type that GGUF has keeps its GGUF number. */
typedef int32_t moeblas_type;
enum {
    MOEBLAS_F32 = 0,
    MOEBLAS_F16 = 1,
    MOEBLAS_Q4_0 = 2,
    MOEBLAS_Q4_1 = 3,
    MOEBLAS_Q5_0 = 6,
    MOEBLAS_Q5_1 = 7,
    MOEBLAS_Q8_0 = 8,
    MOEBLAS_Q2_K = 10,
    MOEBLAS_Q3_K = 11,
    MOEBLAS_Q4_K = 12,
    MOEBLAS_Q5_K = 13,
    MOEBLAS_Q6_K = 14,
    MOEBLAS_IQ2_XXS = 16,
    MOEBLAS_IQ2_XS = 17,
    MOEBLAS_IQ3_XXS = 18,
    MOEBLAS_IQ1_S = 19,
    MOEBLAS_IQ4_NL = 20,
    MOEBLAS_IQ3_S = 21,
    MOEBLAS_IQ2_S = 22,
    MOEBLAS_IQ4_XS = 23,
    MOEBLAS_I32 = 26, /* for ids and tables, not for weights */
    MOEBLAS_IQ1_M = 29,
    MOEBLAS_BF16 = 30,
    MOEBLAS_TQ1_0 = 34,
    MOEBLAS_TQ2_0 = 35,
    MOEBLAS_MXFP4 = 39,
    MOEBLAS_NVFP4 = 40,
    MOEBLAS_Q1_0 = 41,
    MOEBLAS_Q2_0 = 42,
    MOEBLAS_F8_E4M3 = 43,
    /* Our own blocks, for weights that GGUF has no type for. docs/guide/formats.md gives their bytes. */
    MOEBLAS_FP8 = 256,
    MOEBLAS_INT4_G32 = 257,
    MOEBLAS_INT4_G128 = 258,
    MOEBLAS_FP8_G32 = 259,
    MOEBLAS_INT8_G32 = 260
};

typedef struct moeblas_type_info {
    size_t struct_size;
    moeblas_type type;
    const char* name; /* lower case: "q4_k" */
    int64_t block_values;
    int64_t block_bytes; /* a row of K values takes ceil(K / block_values) * block_bytes */
    /* K must be a multiple of this. Where it is less than block_values, a row's last block is still stored whole. */
    int64_t columns_multiple;
} moeblas_type_info;

/* The weight types, by position, by number and by name. */
MOEBLAS_API int32_t moeblas_type_count(void);
MOEBLAS_API moeblas_status moeblas_type_at(int32_t index, moeblas_type_info* info);
MOEBLAS_API moeblas_status moeblas_type_describe(moeblas_type type, moeblas_type_info* info);
MOEBLAS_API moeblas_status moeblas_type_find(const char* name, moeblas_type_info* info);

/* ---- Devices */

typedef struct moeblas_device moeblas_device;

typedef struct moeblas_device_options {
    size_t struct_size;
    /* Host threads for packing and for CPU calls. 0 takes the default count: OMP_NUM_THREADS, or else one for each
     * processor that the thread's affinity and the cgroups' quotas allow. */
    int32_t threads;
    /* The kernels to use, named as in moeblas_device_info. NULL or "" takes those that the back end's environment
     * variable names, or else the best that the device has. */
    const char* kernels;
    /* Nonzero lets the rounding of a token's result depend on its batch, where that is faster. From sm_90 on, CUDA
     * then splits narrow dense GEMMs along K. With AMX, `auto` is bf16 for each expert that has many tokens. The error
     * bars hold, and the same call still gives the same bits. */
    int64_t batch_dependent;
} moeblas_device_options;

typedef struct moeblas_device_info {
    size_t struct_size;
    char name[32];         /* what moeblas_device_open takes: "cpu", "cuda:0" */
    char description[128]; /* the processor or card */
    char kernels[32];      /* the instruction set in use: "avx512", "wgmma" */
    int64_t memory_bytes;
    int32_t threads; /* host threads */
} moeblas_device_info;

/* The devices that can be opened. A missing driver is no error: its devices are not listed. */
MOEBLAS_API moeblas_status moeblas_device_count(int32_t* count);
MOEBLAS_API moeblas_status moeblas_device_at(int32_t index, moeblas_device_info* info);

/* The devices that are present but cannot be opened, such as a card that is too old for this build. */
typedef struct moeblas_unusable_device_info {
    size_t struct_size;
    char name[32];
    char reason[256];
} moeblas_unusable_device_info;
MOEBLAS_API moeblas_status moeblas_unusable_device_count(int32_t* count);
MOEBLAS_API moeblas_status moeblas_unusable_device_at(int32_t index, moeblas_unusable_device_info* info);

/* `name` is "cpu", "cuda", "vulkan" or "opencl". Each may end in ":N"; of the last two, 0 is a GPU if there is one.
 * CUDA uses the card's primary context, which the CUDA runtime and PyTorch use too. `options` may be NULL. Weights,
 * plans and layers keep their device alive, so close in any order. */
MOEBLAS_API moeblas_status moeblas_device_open(const char* name, const moeblas_device_options* options,
                                               moeblas_device** device);
MOEBLAS_API void moeblas_device_close(moeblas_device* device);
MOEBLAS_API moeblas_status moeblas_device_describe(const moeblas_device* device, moeblas_device_info* info);

/* Where a hot call runs: a cudaStream_t on CUDA, a pointer to a moeblas_threads on the CPU. NULL is CUDA's default
 * stream, or as many threads as the device has: OpenMP's if the program links it, otherwise the library's own.
 * interop.h has Vulkan's and OpenCL's streams and buffers. */
typedef void* moeblas_stream;

/* The caller's own thread pool. */
typedef struct moeblas_threads {
    size_t struct_size;
    int32_t count; /* how many tasks can run at once */
    void* pool;
    /* Calls task(data, i) once for each i in [0, tasks), in any order and on any threads, and returns when all have.
     * No task waits for one that has not started, so running them one after the other is correct too. */
    void (*parallel_for)(void* pool, int32_t tasks, void (*task)(void* data, int32_t index), void* data);
} moeblas_threads;

/* The same pointer as a stream, for a caller whose pool is const. The library only reads the struct. */
MOEBLAS_API moeblas_stream moeblas_threads_stream(const moeblas_threads* threads);

/* ---- Memory */

/* Bytes on a device. On the CPU and CUDA, `data` is a pointer. */
typedef struct moeblas_buffer {
    void* data;
    int64_t offset; /* in bytes */
    int64_t bytes;
} moeblas_buffer;

/* A row-major matrix on a device, aligned to its element. With `data` NULL it is an operand left out. */
typedef struct moeblas_view {
    void* data;
    int64_t type;   /* a moeblas_type. This wide, a view has no padding, and so structs can grow by one */
    int64_t stride; /* elements from one row to the next; 0 means no gap */
    int64_t offset; /* in bytes */
} moeblas_view;

/* Helpers for callers with no GPU code of their own. The copies wait for the default stream, and for themselves.
 * Free a buffer before closing its device. */
MOEBLAS_API moeblas_status moeblas_buffer_allocate(moeblas_device* device, int64_t bytes, moeblas_buffer* buffer);
MOEBLAS_API void moeblas_buffer_free(moeblas_device* device, moeblas_buffer buffer);
MOEBLAS_API moeblas_status moeblas_buffer_write(moeblas_device* device, moeblas_buffer to, const void* from,
                                                int64_t bytes);
MOEBLAS_API moeblas_status moeblas_buffer_read(moeblas_device* device, moeblas_buffer from, void* to, int64_t bytes);
MOEBLAS_API moeblas_status moeblas_stream_wait(moeblas_device* device, moeblas_stream stream);

/* ---- Weights */

/* The most rows or columns of any matrix. No tensor or view may span more than 2^48 bytes. */
enum { MOEBLAS_MAX_WIDTH = 1 << 24 };

/* Weights in host memory, as a file stores them: [experts][rows][columns], with blocks along the columns. The strides
 * let one tensor that holds both gate and up, in halves or interleaved, be described as two. */
typedef struct moeblas_tensor {
    size_t struct_size;
    moeblas_type type;
    int64_t experts; /* 0 means 1 */
    int64_t rows;    /* N, the outputs */
    int64_t columns; /* K, the inputs */
    const void* data;
    int64_t row_stride;    /* in bytes; 0 means no gap */
    int64_t expert_stride; /* in bytes; 0 means rows * row_stride */
} moeblas_tensor;

/* A tensor in the order that one device's kernels want. Immutable, so any number of threads may use it, but
 * only with plans made from the same moeblas_device. */
typedef struct moeblas_weights moeblas_weights;

typedef struct moeblas_weights_options {
    size_t struct_size;
    /* CPU only. Nonzero: make no copy, and read the tensor's own memory on every call. It must outlive the weights. */
    int32_t borrow;
    /* CPU only. The NUMA node for each expert's pages, or -1 for the system's choice. May be NULL. */
    const int32_t* expert_nodes;
} moeblas_weights_options;

/* Packing loses nothing. `options` may be NULL. */
MOEBLAS_API moeblas_status moeblas_weights_create(moeblas_device* device, const moeblas_tensor* tensor,
                                                  const moeblas_weights_options* options, moeblas_weights** weights);
MOEBLAS_API void moeblas_weights_destroy(moeblas_weights* weights);
/* The device memory that the weights own. */
MOEBLAS_API int64_t moeblas_weights_bytes(const moeblas_weights* weights);
/* Writes the tensor's original bytes, with no gaps, to host memory. `bytes` must be their size. */
MOEBLAS_API moeblas_status moeblas_weights_unpack(const moeblas_weights* weights, void* to, int64_t bytes);
/* A hot call, for products that the library does not have: decodes `count` experts from `first` on into `to`, which
 * is [count * rows][columns] of f32, f16 or bf16. */
MOEBLAS_API moeblas_status moeblas_weights_expand(const moeblas_weights* weights, int64_t first, int64_t count,
                                                  moeblas_view to, moeblas_stream stream);

#endif
