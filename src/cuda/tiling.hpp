// Chooses the streaming kernel's shape for one launch. No choice here changes a result's bits.
#pragma once

#include "cuda/card.hpp"

namespace moeblas::impl::cuda {

// What the host knows of a call's routing.
struct Load {
    int64_t tokens;
    int32_t top_k, experts;

    int64_t pairs() const { return tokens * top_k; }
};

// The widest tile of a call; its products share it, since they share the work list.
int choose_tile_rows(const Engine& engine, const Load& load);

// The most tiles that any routing can make.
int64_t most_tiles(const Load& load, int tile_rows);

struct Launch {
    Kernel<Product> kernel;
    Grid grid;
    Product product;
};

// Fills in the grid, and the product's deal and stages.
void shape_stream(const Card& card, const Layout& layout, const Load& load, Launch& launch);

// For the product in front of `next`, which has no gate and the same work list.
Lookahead look_ahead_to(const Product& next);

}  // namespace moeblas::impl::cuda
