/* Model files: their tensors, and each MoE block's recipe for layer.h. See docs/guide/models.md for the limits.
 *
 * A model is immutable, so threads may share one. Every pointer that it hands out lives until it is closed. Its files
 * are mapped, not read. Once one of them has been written to, the calls that read them fail with MOEBLAS_BAD_FILE, and
 * pointers into them must not be used. Names are a file's own bytes: escape them for display. */
#ifndef MOEBLAS_MODEL_H
#define MOEBLAS_MODEL_H

#include "moeblas/layer.h"

typedef struct moeblas_model moeblas_model;

/* `path` is a GGUF file or any part of a split one, or a folder of safetensors shards with their config.json. A model
 * opens whatever its architecture and types are. Opening reads only headers. */
MOEBLAS_API moeblas_status moeblas_model_open(const char* path, moeblas_model** model);
MOEBLAS_API void moeblas_model_close(moeblas_model* model);

typedef struct moeblas_model_info {
    size_t struct_size;
    const char* format;       /* "gguf" or "safetensors" */
    const char* architecture; /* as the file names it, or "" */
    const char* name;         /* as the file names it, or "" */
    int64_t bytes;            /* of all its files */
    int64_t tensors;
    int32_t files;      /* that hold tensors */
    int32_t layers;     /* one more than the highest index */
    int64_t side_files; /* that describe the model, such as config.json and the index */
} moeblas_model_info;

MOEBLAS_API moeblas_status moeblas_model_describe(const moeblas_model* model, moeblas_model_info* info);
/* The path of a file that the model was read from: first its `files`, then its `side_files`. */
MOEBLAS_API moeblas_status moeblas_model_file_at(const moeblas_model* model, int64_t index, const char** path);

/* A number or truth value, and a string, of GGUF's metadata or of config.json, where nested keys are joined by dots.
 * A key that is missing, or has a value of another kind, is MOEBLAS_INVALID_ARGUMENT. */
MOEBLAS_API moeblas_status moeblas_model_number(const moeblas_model* model, const char* key, double* value);
MOEBLAS_API moeblas_status moeblas_model_text(const moeblas_model* model, const char* key, const char** value);
/* The same for an array of numbers, and of strings. A single value counts as an array of one. */
MOEBLAS_API moeblas_status moeblas_model_numbers(const moeblas_model* model, const char* key, const double** values,
                                                 int64_t* count);
MOEBLAS_API moeblas_status moeblas_model_texts(const moeblas_model* model, const char* key, const char* const** values,
                                               int64_t* count);

/* ---- Tensors */

typedef struct moeblas_model_tensor_info {
    size_t struct_size;
    const char* name;
    const char* type; /* in lower case; also for types that the library cannot compute with */
    int64_t rank;
    const int64_t* shape; /* the outermost axis first */
    int64_t expert_layer; /* the layer whose recipe takes it as part of its routed experts, or -1 */
} moeblas_model_tensor_info;

MOEBLAS_API moeblas_status moeblas_model_tensor_at(const moeblas_model* model, int64_t index,
                                                   moeblas_model_tensor_info* info);
/* A tensor of up to three axes, as [experts][rows][columns]. It is as stored, without the `scale` below. */
MOEBLAS_API moeblas_status moeblas_model_tensor(const moeblas_model* model, const char* name, moeblas_tensor* tensor);
/* Any tensor's values; `count` must be their number. "NAME.weight" is the linear layer NAME as [N][K], in natural order
 * and with its scales applied, whichever tensors a quantized checkpoint stores it as. */
MOEBLAS_API moeblas_status moeblas_model_values(const moeblas_model* model, const char* name, float* values,
                                                int64_t count);

/* One matrix of those values. */
typedef struct moeblas_model_matrix_info {
    size_t struct_size;
    int64_t rows, columns;
    moeblas_type type; /* that holds its weights exactly; a float type unless it is quantized */
    float scale;       /* on all of its weights, which the file stores apart from them; or 1 */
} moeblas_model_matrix_info;

/* `expert` is 0 unless the tensor is a stack. */
MOEBLAS_API moeblas_status moeblas_model_matrix(const moeblas_model* model, const char* name, int64_t expert,
                                                moeblas_model_matrix_info* info);
/* Copies that matrix to `blocks` in its `type`, with no gaps and without its `scale`. `bytes` must be its size. Column
 * k multiplies the input `order[k]`, which is k unless the checkpoint reorders its columns. `order` has `columns`
 * entries. */
MOEBLAS_API moeblas_status moeblas_model_read_matrix(const moeblas_model* model, const char* name, int64_t expert,
                                                     void* blocks, int64_t bytes, int32_t* order);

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
    const char* obstacle; /* why it cannot be loaded, as far as headers tell; or NULL */
} moeblas_model_layer_info;

MOEBLAS_API moeblas_status moeblas_model_layer_at(const moeblas_model* model, int32_t index,
                                                  moeblas_model_layer_info* info);

/* The recipe of a layer's MoE block: from its normalized input to its output, without the residual. It points into the
 * model's files where it can, and owns whatever had to be converted. It keeps its model alive, so close in any order.
 */
typedef struct moeblas_recipe moeblas_recipe;

typedef struct moeblas_load_options {
    size_t struct_size;
    /* Optional: only these routed experts, in this order. The recipe then has no router. */
    const int32_t* experts;
    int32_t expert_count;
    moeblas_type quantize; /* not 0: the routed experts, which must be floats, are quantized as by moeblas_quantize */
    int32_t threads;       /* 0 takes the default count */
    int32_t outline;       /* nonzero: only sizes, types and routing. No expert is read, and their `data` is NULL */
} moeblas_load_options;

/* Fails rather than guess at an architecture or leave out a tensor of the block. `options` may be NULL. */
MOEBLAS_API moeblas_status moeblas_model_load(const moeblas_model* model, int32_t index,
                                              const moeblas_load_options* options, moeblas_recipe** recipe);
/* Also takes the block's pages of the model's files out of resident memory. */
MOEBLAS_API void moeblas_recipe_destroy(moeblas_recipe* recipe);
/* The desc's pointers live as long as the recipe. With neither a `router` nor a `hash_router`, it is only the routed
 * experts of a block that a recipe cannot describe, and each call brings ids. */
MOEBLAS_API moeblas_status moeblas_recipe_describe(const moeblas_recipe* recipe, moeblas_layer_desc* desc);

/* The short way: loads a layer with no options, and keeps its recipe until the model is closed. */
MOEBLAS_API moeblas_status moeblas_model_layer(const moeblas_model* model, int32_t index, moeblas_layer_desc* desc);

#endif
