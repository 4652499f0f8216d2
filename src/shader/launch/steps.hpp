// The steps that plans are made of. Each compiles its kernels when it is constructed, and only launches after that.
#pragma once

#include <optional>

#include "backend/carver.hpp"
#include "shader/heuristics/tiling.hpp"

namespace moeblas::impl::shader {

// Rows of f32 that start at multiples of 16 bytes.
inline View take_quads(Carver& carver, int64_t rows, int64_t columns) {
    return carver.take_rows(rows, columns, Element::kF32, 4);
}

// Room for a list of kernels/moe/tile_list.inc, with tiles of any size.
inline Address take_list(Carver& carver, const Load& load) {
    carver.take(16 * load.pairs());
    return carver.take(4 * load.pairs());
}

// The rows that a product is to compute.
struct Work {
    Load load;
    int64_t tile_rows;
    Address list;  // left out, all go to expert 0

    int64_t listed_tiles() const { return load.most_tiles(tile_rows); }
};

class Sorter {
public:
    explicit Sorter(Context& context);
    void sort(const Load& load, const ExpertIds& ids, Address offsets, Address positions, Stream stream) const;
    // These fill in `work.list`: from ids, or from what `sort` wrote. `presence` is optional.
    void list(const Work& work, const ExpertIds& ids, Stream stream) const;
    void list(const Work& work, Address offsets, Address positions, Address presence, Stream stream) const;

private:
    void run(SortArguments arguments, const Load& load, const ExpertIds& ids, Stream stream) const;

    const Kernel& kernel_;
};

// The rows that a product reads, before they are prepared.
struct Input {
    View x;
    bool per_pair = false;  // x has a row for each pair, not for each token
    ExpertIds ids;          // for an order, and for `lists`
    View weights;           // optional: scales each pair's row
    bool lists = false;     // preparing is to fill in a list of one-row tiles too
};

class Preparer {
public:
    Preparer(Context& context, Engine engine, int64_t columns);
    bool is_float() const { return is_float_; }
    int64_t bytes(int64_t rows) const;
    // Returns how many pairs share a prepared row.
    uint32_t run(const Work& work, const Input& input, const View& order, Address to, Stream stream) const;

private:
    bool is_float_;
    int64_t columns_;
    const Kernel& kernel_;
};

// One product's kernels, from the narrowest tile to the widest.
class Product {
public:
    using ChooseTilings = std::function<std::vector<Tiling>(const Capabilities&)>;
    Product(Context& context, int64_t columns, const ChooseTilings& choose);

    int64_t most_rows() const { return tilings_.back().rows; }
    // The rows of the narrowest tile that has room for `wanted`, or else of the widest.
    int64_t tile_rows(int64_t wanted) const { return tilings_[index_for(wanted)].rows; }

    // For kernels that find their rows themselves.
    struct Tiles {
        int64_t count, rows, experts;
    };
    template <class KernelArguments>
    void run(const Tiles& tiles, KernelArguments arguments, Stream stream) const {
        const Start start = start_for(tiles, arguments.channels);
        arguments.mode |= start.band << kBandShift;
        launch(start.kernel, arguments, start.groups, stream, start.group_operations);
    }

    // Fills in the arguments that describe the work, and launches.
    template <class KernelArguments>
    void run(const Work& work, KernelArguments arguments, Stream stream) const {
        const bool listed = work.list.base != nullptr;
        const int64_t rows = tile_rows(work.tile_rows);
        const int64_t tiles = listed ? work.listed_tiles() : ceil_div(work.load.pairs(), rows);
        arguments.list = work.list;
        arguments.count = listed ? tiles : work.load.pairs();
        run(Tiles{tiles, rows, work.load.experts}, arguments, stream);
    }

private:
    struct Start {
        const Kernel& kernel;
        int64_t groups, group_operations;
        uint32_t band;
    };
    size_t index_for(int64_t rows) const;
    Start start_for(const Tiles& tiles, int64_t channels) const;

    int64_t columns_;
    std::vector<Tiling> tilings_;
    std::vector<const Kernel*> kernels_;
};

// Where a product's results go, and what is done to them first.
struct Output {
    View y;
    Activation activation;
    std::optional<std::pair<float, float>> alpha_and_beta;  // in the place of an activation
};

// A projection, with its gate if it has one. They run together if they can, and otherwise the gate goes first.
class Projector {
public:
    struct Problem {
        Precision precision;
        Layout layout;
        std::optional<Layout> gate;
        int64_t rows, columns;
        bool reordered = false;
        bool prepares = false;  // tiles of one row write prepared int8 rows, for the next product
    };
    struct Scratch {
        Address prepared, gate_values;
    };

    Projector(Context& context, const Problem& problem);

    std::string kernels() const;
    bool prepares() const { return problem_.prepares; }
    int64_t tile_rows(int64_t wanted) const;
    Scratch take(Carver& carver, const Load& load, bool prepared_per_pair) const;

    void run(const Work& work, const Input& input, const Projection& projection, const Projection& gate,
             const Scratch& scratch, const Output& output, Stream stream) const;
    // For an input that is prepared already, with a row for each pair. With `skip`, the sums are 0 and nothing is read.
    void multiply(const Work& work, Address prepared, const Projection& projection, const Output& output, bool skip,
                  Stream stream) const;

private:
    struct Pass {
        Pass(Context& context, const Problem& problem, const Layout& layout, uint32_t matrices, bool prepares);
        void run(const Work& work, ProductArguments arguments, const Weights* weights, const Weights* gate,
                 Stream stream) const;

        Engine engine;
        Preparer preparer;
        Address table;
        Product product;
    };

    ProductArguments arguments(const Projection& projection, const Projection& gate, const Output& output) const;

    Problem problem_;
    bool together_;
    Pass main_;
    std::optional<Pass> gate_;
};

class Combiner {
public:
    explicit Combiner(Context& context);
    // `parts` is from take_quads.
    void run(const Load& load, const View& parts, int64_t columns, const ExpertIds& ids, const View& weights,
             const View& addend, const View& y, Stream stream) const;

private:
    const Kernel& kernel_;
};

}  // namespace moeblas::impl::shader
