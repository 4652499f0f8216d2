#include "cpu/pack/transposition.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "cpu/pack/packing.hpp"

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

// Writes the program, unit after unit.
class Compiler {
public:
    Compiler(const Layout& layout, const std::vector<Cell>& cells, int unit_steps, int unit_bytes)
        : layout_(layout), cells_(cells), unit_bytes_(unit_bytes) {
        program_.unit_steps = unit_steps;
        program_.units = chunk_steps(layout) / unit_steps;
        program_.code_flip = cells[0].flip;
        program_.scale_width = cell_width(layout, kScales);
    }

    std::optional<Transposition> compile() {
        for (start(0); unit_ < program_.units; start(unit_ + 1)) {
            for (size_t next = 0; next < code_cells(); ++next) {
                const Cell& cell = cells_[next];
                if (starts_plain_codes(next)) {
                    program_.code_loads.push_back({source(cell.sources[0] / 8), destination(cell)});
                    next += kLoadCells - 1;
                } else {
                    add_move(cell);
                }
            }
            add_scales();
        }
        if (std::ssize(program_.spare_loads) * kLoadCells * kWordCell > Transposition::kSpareBytes) return {};
        return program_;
    }

private:
    void start(int unit) {
        unit_ = unit;
        first_spare_load_ = program_.spare_loads.size();
    }

    int source(int byte) const { return unit_ * unit_bytes_ + byte; }
    int destination(const Cell& cell) const {
        const int before =
            unit_ * cell_count(layout_, cell.plane, program_.unit_steps) * cell_width(layout_, cell.plane);
        return (before + cell.index * cell.width) * kPanelRows;
    }

    size_t code_cells() const { return cell_count(layout_, kCodes, program_.unit_steps); }

    void add_scales() {
        for (size_t next = code_cells(); next < cells_.size(); ++next) {
            const Cell& cell = cells_[next];
            if (is_lone_plain_scale(cell)) {
                program_.scale_loads.push_back({source(cell.sources[0] / 8), destination(cell)});
            } else {
                add_move(cell);
            }
        }
    }

    // Whether the cell is the unit's bytes from bit `first` on, as they stand.
    static bool is_plain(const Cell& cell, int first) {
        for (int bit = 0; bit < 8 * cell.width; ++bit) {
            if (cell.sources[bit] != first + bit) return false;
        }
        return first % 8 == 0;
    }

    bool starts_plain_codes(size_t first) const {
        if (first + kLoadCells > cells_.size()) return false;
        for (int i = 0; i < kLoadCells; ++i) {
            const Cell& cell = cells_[first + i];
            if (cell.plane != kCodes || cell.flip != program_.code_flip) return false;
            if (!is_plain(cell, cells_[first].sources[0] + 32 * i)) return false;
        }
        return true;
    }

    // Several scales are cheaper as one load and some moves.
    bool is_lone_plain_scale(const Cell& cell) const {
        return cell.plane == kScales && cell.width <= 2 && cell_count(layout_, kScales, program_.unit_steps) == 1 &&
               cell.flip == 0 && is_plain(cell, cell.sources[0]) && cell.sources[0] / 8 + kLoadBytes <= unit_bytes_;
    }

    // Where a bit of the unit is in the spare room: its cell, and its place in that. Adds a load if none has brought
    // it. No load leaves the unit, since the unit may end the file.
    std::pair<int, int> find_spare(int bit) {
        std::vector<Transposition::Load>& loads = program_.spare_loads;
        const int byte = source(bit / 8);
        auto load = std::find_if(loads.begin() + first_spare_load_, loads.end(),
                                 [&](const auto& load) { return load.from <= byte && byte < load.from + kLoadBytes; });
        if (load == loads.end()) {
            const int to = static_cast<int>(loads.size()) * kLoadCells * kWordCell;
            load = loads.insert(load, {std::min(byte, source(unit_bytes_ - kLoadBytes)), to});
        }
        return {load->to + (byte - load->from) / 4 * kWordCell, (byte - load->from) % 4 * 8 + bit % 8};
    }

    // Bits that travel the same way share a term.
    void add_move(const Cell& cell) {
        std::map<std::pair<int, int>, uint32_t> masks;
        for (int bit = 0; bit < 32; ++bit) {
            if (cell.sources[bit] < 0) continue;
            const auto [from, place] = find_spare(cell.sources[bit]);
            masks[{from, bit - place}] |= 1U << bit;
        }
        std::vector<Transposition::Term> terms = as_exchanges(cell);
        if (terms.empty() || terms.size() > masks.size()) {
            terms.clear();
            for (const auto& [path, mask] : masks) terms.push_back({path.first, path.second, mask});
        }
        program_.terms.insert(program_.terms.end(), terms.begin(), terms.end());
        program_.moves.push_back(
            {cell.plane, destination(cell), cell.width, static_cast<int>(terms.size()), cell.flip});
    }

    // A string of 32 bits becomes a 1-bit field by reordering the five digits of each bit's position. No two bits then
    // travel the same way, but one exchange swaps two digits for all. Empty if the cell is not of that kind.
    std::vector<Transposition::Term> as_exchanges(const Cell& cell) {
        if (cell.flip != 0 || cell.sources[0] < 0 || find_spare(cell.sources[0]).second != 0) return {};
        std::vector<Transposition::Term> terms{{find_spare(cell.sources[0]).first, 0, ~0U}};
        std::array<int, 32> now{};
        std::iota(now.begin(), now.end(), cell.sources[0]);
        for (int low = 1; low < 32; low *= 2) {
            for (int high = 2 * low; high < 32; high *= 2) {
                if (now[high] != cell.sources[low]) continue;
                terms.push_back({Transposition::kExchange, high - low, 0});
                for (int bit = 0; bit < 32; ++bit) {
                    if ((bit & (low | high)) != low) continue;
                    terms.back().mask |= 1U << bit;
                    std::swap(now[bit], now[bit + high - low]);
                }
            }
        }
        if (now != cell.sources) terms.clear();
        return terms;
    }

    Layout layout_;
    const std::vector<Cell>& cells_;
    int unit_bytes_, unit_ = 0;
    size_t first_spare_load_ = 0;
    Transposition program_{};
};

}  // namespace

std::optional<Transposition> find_transposition(const Layout& layout, const RowCodec& codec) {
    const auto steps = static_cast<int>(ceil_div(std::max<int64_t>(codec.block_values, layout.group), kStep));
    const auto bytes = static_cast<int>(codec.bytes(steps * kStep));
    if (bytes < kLoadBytes) return {};
    const std::vector<Cell> cells = Prober(layout, codec, steps, bytes).trace();
    if (cells.empty()) return {};
    return Compiler(layout, cells, steps, bytes).compile();
}

}  // namespace moeblas::impl::cpu
