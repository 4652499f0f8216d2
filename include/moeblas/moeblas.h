/* moeblas: quantized matrix multiplication and mixture-of-experts layers. This header brings the whole C interface. */
#ifndef MOEBLAS_MOEBLAS_H
#define MOEBLAS_MOEBLAS_H

#include "moeblas/cache.h"
#include "moeblas/compat.h"
#include "moeblas/core.h"
#include "moeblas/interop.h"
#include "moeblas/layer.h"
#include "moeblas/measure.h"
#include "moeblas/model.h"
#include "moeblas/ops.h"
#include "moeblas/quantize.h"
#include "moeblas/reference.h"
#include "moeblas/training.h"

#endif
