/* Models larger than the card: layers whose routed experts stay in host memory, and share a cache on a CUDA card.
 *
 * In each call the card multiplies the experts that it has, while the host's threads multiply the others. The cache
 * learns which experts are busy, and uploads them as it runs. A call is still a hot call, and can be captured. But one
 * of 32 tokens or more that is not being captured waits for its stream, and then for the host's share of its work.
 *
 * The two processors round differently, so a token's last bits depend on where its experts ran. */
#ifndef MOEBLAS_CACHE_H
#define MOEBLAS_CACHE_H

#include "moeblas/layer.h"

typedef struct moeblas_cache_desc {
    size_t struct_size;
    moeblas_device* host; /* a CPU device, whose threads and kernels take the misses */
    int64_t layer_count;
    /* In the order in which they run. The routed experts' tensors must outlive the cache, which makes no copy. */
    const moeblas_layer_desc* const* layers;
    int64_t bytes;      /* of the card's memory, for the routed experts. With 0, the host multiplies them all */
    int64_t max_tokens; /* of a call; at least 1 */
    moeblas_precision precision;
    /* Nonzero: never pin the tensors' memory. Otherwise they are pinned if the system allows it, and if they take at
     * most three quarters of main memory. That makes uploads several times as fast. */
    int32_t leave_pageable;
} moeblas_cache_desc;

typedef struct moeblas_cache_statistics {
    size_t struct_size;
    int64_t slots, slot_bytes; /* a slot holds any one expert */
    int64_t pairs;             /* of a token and an expert, in all calls so far */
    int64_t missed_pairs;      /* those whose expert was not on the card when the call began */
    int64_t host_pairs;        /* those of them that the host multiplied; the others' experts were uploaded in time */
    int64_t uploads;
} moeblas_cache_statistics;

typedef struct moeblas_cache moeblas_cache;

/* It times the link and the host's threads, for a fraction of a second, and starts two threads of its own. */
MOEBLAS_API moeblas_status moeblas_cache_create(moeblas_device* card, const moeblas_cache_desc* desc,
                                                moeblas_cache** cache);
/* Wait for its layers' calls first. */
MOEBLAS_API void moeblas_cache_destroy(moeblas_cache* cache);
/* For the functions of layer.h; NULL if there is no such layer. It lives as long as the cache, and
 * moeblas_layer_weights gives none of its routed experts. Calls of one cache's layers must follow one another on the
 * card, as they do on one stream. If the host fails in one, its result is NaN, and later calls return the error. */
MOEBLAS_API const moeblas_layer* moeblas_cache_layer(const moeblas_cache* cache, int64_t index);
MOEBLAS_API moeblas_status moeblas_cache_describe(const moeblas_cache* cache, moeblas_cache_statistics* statistics);

#endif
