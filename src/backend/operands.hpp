// The small values that calls are made of. Plain data, so that a back end can hand them to a kernel as they are.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moeblas::impl {

enum class Element : uint8_t { kF32, kF16, kBf16, kI32 };

constexpr int element_bytes(Element element) { return element == Element::kF16 || element == Element::kBf16 ? 2 : 4; }

// A place in device memory. `base` is a pointer where the device has them, and a buffer's handle elsewhere.
struct Address {
    void* base = nullptr;
    int64_t offset = 0;

    constexpr std::byte* pointer() const { return static_cast<std::byte*>(base) + offset; }
};

// A row-major matrix, or with no base an operand left out.
struct View {
    Address address;
    int64_t stride = 0;  // in elements, and always filled in
    Element element = Element::kF32;

    constexpr explicit operator bool() const { return address.base != nullptr; }
    template <class T>
    constexpr T* row(int64_t index) const {
        return static_cast<T*>(static_cast<void*>(address.pointer())) + index * stride;
    }
};

// The numbers are those of moeblas_precision.
enum class Precision : uint8_t { kAuto, kF32, kFp8, kInt8, kBf16 };

// A block of 32 int8 activations has outliers if a few loud values have left the others too few levels: if kSmallCount
// codes are within `small_code` of zero, or `lost_count` values that are not zero have codes within 1.
struct OutlierTest {
    static constexpr int kSmallCount = 28;
    uint8_t small_code, lost_count;
};
inline constexpr OutlierTest kInputOutliers{8, 20};
// What an activation function gives has a long tail by nature, and its large values have ordinary weights.
inline constexpr OutlierTest kActivatedOutliers{4, 24};

// The functions and their numbers are those of moeblas_activation.
struct Activation {
    enum Function : uint8_t {
        kIdentity,
        kSilu,
        kGelu,
        kGeluTanh,
        kRelu,
        kReluSquared,
        kSiluClampBefore,
        kSiluClampAfter,
        kSwigluOai,
        kSitu,
    };
    Function function = kIdentity;
    float limit = 0;  // defaults are filled in: infinity where there is no limit
    float alpha = 0;
};

// As moeblas_route_desc, with defaults filled in: without groups, `groups` and `groups_used` are 1.
struct Router {
    enum Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };
    int32_t experts, top_k;
    Scoring scoring;
    bool renormalize;
    bool groups_by_max;   // MOEBLAS_SOFTMAX_GROUP_MAX
    bool ranks_by_logit;  // MOEBLAS_SIGMOID_LOGIT_BIAS
    float scale;
    int32_t groups, groups_used;
};

// A hash router's table. That router has R experts and chooses them all: its expert i is the token's i-th in the table.
struct TokenExperts {
    View token_ids;  // left out, a router's experts are themselves
    View table;      // every entry is a column of the logits
    int32_t vocabulary = 0;

    constexpr bool is_unknown(int64_t token) const {
        if (!token_ids) return false;
        const int32_t id = *token_ids.row<const int32_t>(token);
        return id < 0 || id >= vocabulary;
    }
    constexpr int32_t expert(int64_t token, int32_t index) const {
        if (!token_ids) return index;
        return table.row<const int32_t>(is_unknown(token) ? 0 : *token_ids.row<const int32_t>(token))[index];
    }
};

// The experts that tokens ask for.
struct ExpertIds {
    View ids;  // left out, every pair goes to expert 0
    View map;
    int64_t map_size = 0;

    // The pair's expert, or -1 if it is not here.
    constexpr int32_t expert(int64_t token, int32_t slot, int32_t experts) const {
        int32_t id = ids ? ids.row<const int32_t>(token)[slot] : 0;
        if (map) id = id >= 0 && id < map_size ? map.row<const int32_t>(0)[id] : -1;
        return id >= 0 && id < experts ? id : -1;
    }
};

}  // namespace moeblas::impl
