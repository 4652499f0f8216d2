#include "cpu/transposition.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "cpu/packing.hpp"

namespace moeblas::impl::cpu {
namespace {

constexpr int kLoadBytes = Transposition::kLoadBytes;
constexpr int kLoadCells = Transposition::kLoadCells;

// Where the bits of one cell come from.
struct Cell {
    Plane plane;
    int index, offset, width;
    uint32_t flip = 0;
    std::array<int, 32> sources{};  // a bit of the unit, or -1
};

class Prober {
public:
    Prober(const Layout& layout, const RowCodec& codec, int steps, int bytes)
        : layout_(layout), codec_(codec), steps_(steps), unit_(bytes), chunk_(chunk_bytes(layout, steps)) {
        for (int plane = 0; plane < kPlanes; ++plane) {
            const int width = cell_width(layout, plane);
            for (int index = 0; index < cell_count(layout, plane, steps); ++index) {
                const int offset = plane_offset(layout, plane, steps) + index * width * kPanelRows;
                cells_.push_back({static_cast<Plane>(plane), index, offset, width});
            }
        }
    }

    // Empty unless the sources found explain random units too.
    std::vector<Cell> trace() {
        pack();
        for (Cell& cell : cells_) {
            cell.flip = packed(cell);
            cell.sources.fill(-1);
        }
        for (int bit = 0; bit < 8 * std::ssize(unit_); ++bit) {
            unit_[bit / 8] = std::byte{1} << bit % 8;
            pack();
            unit_[bit / 8] = {};
            for (Cell& cell : cells_) {
                const uint32_t changed = packed(cell) ^ cell.flip;
                if (changed != 0) cell.sources[std::countr_zero(changed)] = bit;
            }
        }
        std::minstd_rand random;
        for (int trial = 0; trial < 64; ++trial) {
            for (std::byte& byte : unit_) byte = static_cast<std::byte>(random() >> 8);
            pack();
            for (const Cell& cell : cells_) {
                if (packed(cell) != predicted(cell)) return {};
            }
        }
        return cells_;
    }

private:
    void pack() { pack_row(layout_, codec_, unit_.data(), steps_ * kStep, chunk_.data(), 0); }

    uint32_t packed(const Cell& cell) const {
        uint32_t value = 0;
        std::memcpy(&value, &chunk_[cell.offset], cell.width);
        return value;
    }

    uint32_t predicted(const Cell& cell) const {
        uint32_t value = cell.flip;
        for (int bit = 0; bit < 32; ++bit) {
            const int source = cell.sources[bit];
            if (source >= 0) value ^= (std::to_integer<uint32_t>(unit_[source / 8]) >> source % 8 & 1) << bit;
        }
        return value;
    }

    Layout layout_;
    RowCodec codec_;
    int steps_;
    std::vector<std::byte> unit_, chunk_;
    std::vector<Cell> cells_;
};

// Whether the next four cells are 16 bytes of the unit as they stand.
bool starts_plain_run(const std::vector<Cell>& cells, size_t first) {
    const Cell& head = cells[first];
    if (first + kLoadCells > cells.size() || head.sources[0] % 8 != 0) return false;
    for (int bit = 0; bit < 8 * kLoadBytes; ++bit) {
        const Cell& cell = cells[first + bit / 32];
        const bool in_place = cell.sources[bit % 32] == head.sources[0] + bit;
        if (cell.plane != kCodes || cell.flip != head.flip || !in_place) return false;
    }
    return true;
}

// The position of a unit's bit among the spare cells. Adds a load if none has it, which never leaves the unit.
int spare_bit(Transposition& program, int source) {
    const int byte = source / 8;
    auto load = std::find_if(program.spare_loads.begin(), program.spare_loads.end(),
                             [&](const auto& load) { return load.offset <= byte && byte < load.offset + kLoadBytes; });
    if (load == program.spare_loads.end()) {
        load = program.spare_loads.insert(load, {std::min(byte, program.unit_bytes - kLoadBytes), program.spare_cells});
        program.spare_cells += kLoadCells;
    }
    return load->cell * 32 + source - load->offset * 8;
}

// Bits that travel the same way share a term.
void add_move(Transposition& program, const Cell& cell) {
    std::vector<Transposition::Term> terms;
    for (int bit = 0; bit < 32; ++bit) {
        if (cell.sources[bit] < 0) continue;
        const int from = spare_bit(program, cell.sources[bit]);
        const auto right = static_cast<uint32_t>(std::max(from % 32 - bit, 0));
        const auto left = static_cast<uint32_t>(std::max(bit - from % 32, 0));
        auto term = std::find_if(terms.begin(), terms.end(), [&](const auto& term) {
            return term.cell == from / 32 && term.right == right && term.left == left;
        });
        if (term == terms.end()) term = terms.insert(term, {from / 32, right, left, 0});
        term->mask |= 1U << bit;
    }
    program.terms.insert(program.terms.end(), terms.begin(), terms.end());
    program.moves.push_back(
        {cell.plane, cell.index * cell.width * kPanelRows, cell.width, static_cast<int>(terms.size()), cell.flip});
}

}  // namespace

std::optional<Transposition> find_transposition(const Layout& layout, const RowCodec& codec) {
    Transposition program{};
    program.unit_steps = static_cast<int>(ceil_div(codec.block_values, kStep));
    program.unit_bytes = static_cast<int>(codec.bytes(program.unit_steps * kStep));
    if (program.unit_bytes < kLoadBytes) return {};
    for (int plane = 0; plane < kPlanes; ++plane) {
        program.plane_bytes[plane] =
            cell_count(layout, plane, program.unit_steps) * cell_width(layout, plane) * kPanelRows;
    }

    const std::vector<Cell> cells = Prober(layout, codec, program.unit_steps, program.unit_bytes).trace();
    for (size_t next = 0; next < cells.size();) {
        if (starts_plain_run(cells, next)) {
            program.code_loads.push_back({cells[next].sources[0] / 8, cells[next].index, cells[next].flip});
            next += kLoadCells;
        } else {
            add_move(program, cells[next++]);
        }
    }
    if (cells.empty() || program.spare_cells > Transposition::kSpareCells) return {};
    return program;
}

}  // namespace moeblas::impl::cpu
