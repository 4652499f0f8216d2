/* Model files: their tensors, and each MoE block's recipe for layer.h. docs/models.md has the architectures and limits.
 *
 * A model is immutable, so threads may share one. Every pointer that it hands out lives until it is closed. Its files
 * are mapped, not read, and must not change while it is open. Names are a file's own bytes: escape them for display. */
#ifndef MOEBLAS_MODEL_H
#define MOEBLAS_MODEL_H

#include "moeblas/layer.h"

typedef struct moeblas_model moeblas_model;

/* `path` is a GGUF file, or any part of a split one. A model opens whatever its architecture and types are. */
MOEBLAS_API moeblas_status moeblas_model_open(const char* path, moeblas_model** model);
MOEBLAS_API void moeblas_model_close(moeblas_model* model);

typedef struct moeblas_model_info {
    size_t struct_size;
    const char* format;       /* "gguf" */
    const char* architecture; /* as the file names it, or "" */
    const char* name;         /* as the file names it, or "" */
    int64_t bytes;            /* of all its files */
    int64_t tensors;
    int32_t files;
    int32_t layers; /* one more than the highest index */
} moeblas_model_info;

MOEBLAS_API moeblas_status moeblas_model_describe(const moeblas_model* model, moeblas_model_info* info);

/* ---- Tensors */

typedef struct moeblas_model_tensor_info {
    size_t struct_size;
    const char* name;
    const char* type; /* in lower case; also for types that the library cannot compute with */
    int64_t rank;
    const int64_t* shape; /* the outermost axis first */
} moeblas_model_tensor_info;

MOEBLAS_API moeblas_status moeblas_model_tensor_at(const moeblas_model* model, int64_t index,
                                                   moeblas_model_tensor_info* info);
/* A tensor of up to three axes, as [experts][rows][columns]. */
MOEBLAS_API moeblas_status moeblas_model_tensor(const moeblas_model* model, const char* name, moeblas_tensor* tensor);

/* ---- Layers */

typedef int32_t moeblas_layer_kind;
enum {
    MOEBLAS_LAYER_ABSENT = 0, /* the model has no tensor of this layer */
    MOEBLAS_LAYER_DENSE = 1,  /* it has no experts */
    MOEBLAS_LAYER_MOE = 2
};

/* What can be told of a layer, even of one that cannot run. The rest is 0 or "". */
typedef struct moeblas_model_layer_info {
    size_t struct_size;
    moeblas_layer_kind kind;
    int32_t experts; /* E */
    int64_t hidden;  /* H */
    int64_t width;   /* I */
    const char* gate_type;
    const char* up_type;
    const char* down_type;
    const char* obstacle; /* why moeblas_model_layer would fail, or NULL */
} moeblas_model_layer_info;

MOEBLAS_API moeblas_status moeblas_model_layer_at(const moeblas_model* model, int32_t index,
                                                  moeblas_model_layer_info* info);
/* The recipe of a layer's MoE block: from its normalized input to its output, without the residual. It fails rather
 * than guess at an architecture or leave out a tensor of the block. */
MOEBLAS_API moeblas_status moeblas_model_layer(const moeblas_model* model, int32_t index, moeblas_layer_desc* desc);

#endif
