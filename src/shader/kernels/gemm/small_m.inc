// The product for a few rows in f32, where gemm.inc would have too few threads to fill a device.
//
// Tile: kLefts strips of 32 channels, half of them the gate's if there is one, by up to kRights rows of one expert.
//   Teams of 32 lanes take turns along K, a block each a round. A lane decodes a channel of each strip into registers,
//   and meets every row's block in shared memory. The dots go there too, kRun rows at a time, and are added up in
//   order, so the sums have the bits that gemm.inc gives them.
// Bound: by the multiply-adds, and by shared memory's broadcasts of the rows.
#include "scheduler.inc"

VALUE(kTileChannels, 32u * kLefts)
VALUE(kOutputs, kTileChannels / kMatrices)
VALUE(kResultStride, kTileChannels / 4u)
// The quads hold each team's dots, and then each team's rows, with gaps that spread the teams over the banks.
VALUE(kDotStride, kRun * kTileChannels / 4u + 2u)
VALUE(kRightsAt, kDepth * kDotStride)
VALUE(kRightStride, kRights * BLOCK_QUADS + 1u)
VALUE(kRunSums, kRun * kTileChannels / kThreads)  // of a thread
VALUE(kSums, kRights / kRun * kRunSums)
VALUE(kRightLoads, kRights / 4u)  // a team loads four rows at a time

#include "tile_epilogue.inc"

// Where a channel's blocks lie side by side, so do the threads that load them. They go in twos, since shared memory
// is twice as quick at a read that neighbours have in common.
FUNCTION uint own_team() { return kAlongDepth != 0u ? thread_index() / 2u % kDepth : thread_index() / 32u; }
FUNCTION uint own_lane() {
    return kAlongDepth != 0u ? thread_index() / (2u * kDepth) * 2u + thread_index() % 2u : thread_index() % 32u;
}

// Four rows at a time give a lane independent sums to work on.
FUNCTION void multiply_run(Shared s, uint first, uint rows, IN_OUT(Operand, w, kLefts)) {
    uint team = own_team();
    ROLLED for (uint row = 0u; row < kRun && first + row < rows; row += 4u) {
        float dots[4u * kLefts];
        UNROLL for (uint i = 0u; i < 4u * kLefts; ++i) dots[i] = 0.0f;
        UNROLL for (uint quad = 0u; quad < BLOCK_QUADS; ++quad) {
            UNROLL for (uint i = 0u; i < 4u; ++i) {
                uint4 x = load_quad(s, kRightsAt + team * kRightStride + (first + row + i) * BLOCK_QUADS + quad);
                UNROLL for (uint left = 0u; left < kLefts; ++left) {
                    dots[i * kLefts + left] = add_dot(w[left].quads[quad], x, dots[i * kLefts + left]);
                }
            }
        }
        uint at = team * kDotStride + row * (kTileChannels / 4u);
        UNROLL for (uint i = 0u; i < 4u * kLefts; ++i) store_in_quads(s, at + 8u * i, own_lane(), dots[i]);
    }
}

FUNCTION uint4 load_lane_quad(Row row, uint block) {
    return load128(row.start + (BLOCK_BYTES * block + 16u * (thread_index() % BLOCK_QUADS)));
}

FUNCTION void run(Arguments own, Shared s RUN_IMAGES) {
    ProductArguments a = product_arguments(own);
    Item item = find_item(own, kRights, kOutputs / 32u);
    if (is_empty(item)) return;
    uint thread = thread_index();
    // Of the rows, 32 neighbours stage one block.
    uint lane = thread % 32u;
    uint staged = thread / 32u;
    uint rows = item.tile.rows;
    uint last_block = most(a.blocks, 1u) - 1u;

    Source sources[kLefts];
    Loaded records[kLefts];
    UNROLL for (uint left = 0u; left < kLefts; ++left) {
        sources[left] = open_source(own, item, 32u * left / kOutputs, 32u * left % kOutputs / 32u, own_lane());
        records[left] = load_block(sources[left], least(own_team(), last_block));
    }
    Row input_rows[kRightLoads];
    uint4 inputs[kRightLoads];
    UNROLL for (uint i = 0u; i < kRightLoads; ++i) {
        uint token = 4u * i + lane / BLOCK_QUADS;
        uint position = position_in(own, item.tile, token);
        if (staged == 0u && lane % BLOCK_QUADS == 0u) WORD(s, token) = position;
        input_rows[i] = open_row(own, position);
        inputs[i] = load_lane_quad(input_rows[i], least(staged, last_block));
    }

    float sums[kSums];
    UNROLL for (uint i = 0u; i < kSums; ++i) sums[i] = 0.0f;
    ROLLED for (uint first = 0u; first < a.blocks; first += kDepth) {
        Operand w[kLefts];
        UNROLL for (uint left = 0u; left < kLefts; ++left) w[left] = decode_block(sources[left], records[left]);
        UNROLL for (uint i = 0u; i < kRightLoads; ++i) {
            store_quad(s, kRightsAt + staged * kRightStride + 32u * i + lane, inputs[i]);
        }
        UNROLL for (uint left = 0u; left < kLefts; ++left) {
            records[left] = load_block(sources[left], least(first + kDepth + own_team(), last_block));
        }
        UNROLL for (uint i = 0u; i < kRightLoads; ++i) {
            inputs[i] = load_lane_quad(input_rows[i], least(first + kDepth + staged, last_block));
        }
        UNROLL for (uint turn = 0u; turn < kRights / kRun; ++turn) {
            sync_group();
            multiply_run(s, turn * kRun, rows, w);
            sync_group();
            UNROLL for (uint i = 0u; i < kDepth * kRunSums; ++i) {
                uint team = i / kRunSums;
                uint index = turn * kRunSums + i % kRunSums;
                float dots = load_from_quads(s, team * kDotStride + i % kRunSums * (kThreads / 4u), thread);
                if (team == 0u || first + team < a.blocks) sums[index] = fused(dots, 1.0f, sums[index]);
            }
        }
    }

    sync_group();
    UNROLL for (uint i = 0u; i < kSums; ++i) store_in_quads(s, i * (kThreads / 4u), thread, sums[i]);
    sync_group();
    Channel channels[4];
    find_channels(a, item, channels);
    finish_rows(a, s, channels, 0u, rows);
    end_group();
}
