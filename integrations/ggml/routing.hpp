// Finds the routers in llama.cpp's graphs. One that chooses among groups of experts is left to ggml.
//
//     logits  = MUL_MAT(a matrix of floats, x), perhaps plus a row
//     scores  = their SOFT_MAX or SIGMOID, or the logits themselves
//     ids     = a view of the ARGSORT of the scores, perhaps plus a row
//     weights = the scores at those ids; divided by their sum, or for plain logits their SOFT_MAX; perhaps scaled
#pragma once

#include "patterns.hpp"

namespace moeblas::ggml {

// Adds those of at most this many tokens to `matches`, which stay in the graph's order.
void add_routings(const Graph& graph, int64_t most_tokens, std::vector<Match>& matches);

}  // namespace moeblas::ggml
