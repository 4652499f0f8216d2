// The activation functions. A result is activate(gate) * up_factor(up), or activate(up) where there is no gate.

// These keep a NaN, which min and max need not. They ask its bits, since NVIDIA's Vulkan compiler turns a choice by one
// comparison into a min or max.
FUNCTION float at_most(float value, float limit) { return is_number(value) && value > limit ? limit : value; }
FUNCTION float at_least(float value, float limit) { return is_number(value) && value < limit ? limit : value; }
FUNCTION float times_sigmoid(float value, float z) { return value * (1.0f / (1.0f + exp(-z))); }

// The normal distribution, to 1e-7, by formula 7.1.26 of Abramowitz and Stegun. GLSL has no erf.
FUNCTION float normal_below(float x) {
    float t = 1.0f / fused(0.23164189f, fabs(x), 1.0f);
    float series = fused(fused(fused(fused(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t,
        0.254829592f);
    float twice_tail = series * t * exp(-0.5f * x * x);
    return x < 0.0f ? 0.5f * twice_tail : fused(-0.5f, twice_tail, 1.0f);
}

// limit * tanh(value / limit). Near 0, where the exponential's form cancels, it takes the series.
FUNCTION float soft_cap(float value, float limit) {
    if (fabs(limit) > 1e30f) return value;  // GLSL need not divide by infinity
    float z = value / limit;
    float s = z * z;
    float series = fused(fused(fused(fused(0.021869489f, s, -0.053968254f), s, 0.13333333f), s, -0.33333333f), s, 1.0f);
    return s < 0.09f ? value * series : limit * (times_sigmoid(2.0f, z + z) - 1.0f);
}

FUNCTION float activate(uint function, float g, float limit, float alpha) {
    if (function == kIdentity) return g;
    if (function == kGelu) return g * normal_below(g);
    if (function == kRelu) return at_least(g, 0.0f);
    if (function == kReluSquared) return at_least(g, 0.0f) * g;
    if (function == kSitu) return times_sigmoid(soft_cap(g, limit), g);
    if (function == kSiluClampBefore || function == kSwigluOai) g = at_most(g, limit);
    // The rest are g * sigmoid(slope * g). So is GELU's tanh form, since 1 + tanh(z) is 2 * sigmoid(2 * z).
    float slope = function == kSwigluOai ? alpha : 1.0f;
    if (function == kGeluTanh) slope = fused(0.071354816f * g, g, 1.5957691f);
    float value = times_sigmoid(g, slope * g);
    return function == kSiluClampAfter ? at_most(value, limit) : value;
}

FUNCTION float up_factor(uint function, float u, float limit, float alpha) {
    if (function == kSitu) return soft_cap(u, alpha);
    if (function < kSiluClampBefore) return u;  // it and those after it clamp
    return at_least(at_most(u, limit), -limit) + (function == kSwigluOai ? 1.0f : 0.0f);
}
