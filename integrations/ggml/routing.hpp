// Finds the routers in llama.cpp's graphs.
//
//     logits  = MUL_MAT(a matrix of floats, x), perhaps plus a row
//     scores  = their SOFT_MAX or SIGMOID, the SQRT of their SOFTPLUS, or the logits themselves
//     ids     = the top of the scores, perhaps plus a row, and perhaps only within the groups whose top two are best
//     weights = the scores at those ids; divided by their sum, or for plain logits their SOFT_MAX; perhaps scaled
#pragma once

#include "patterns.hpp"

namespace moeblas::ggml {

// Adds those of at most this many tokens to `matches`, which stay in the graph's order.
void add_routings(const Graph& graph, int64_t most_tokens, std::vector<Match>& matches);

}  // namespace moeblas::ggml
