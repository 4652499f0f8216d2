// gemm.inc's way with the residuals of blocks that have outliers (see prepared.inc).
//
// They are further blocks along K, after the last, whose weights are loaded again. Few blocks have one, so the main
// loop only marks them, and then stages are made of the marked blocks alone. A token that has no residual there adds
// zeros, which leave its sums' bits as they are, and runs of such tokens are skipped.
//
//     K        0  1  2  3 | 4  5  6  7 | 2  7        the last stage has the residuals of blocks 2 and 7
//     marks          *               *
//
// A channel that is loud in every token so costs one block more, and the worst case is twice the work.
//
// In shared memory's words, the positions are followed by the marks, a bit each, and then by a word for each mark, with
// a bit for each run of tokens that set it. A long row has several blocks to a mark.
VALUE(kMarksAt, kTileM)
VALUE(kMarkedRunsAt, kMarksAt + kMarkWords)
VALUE(kMarksEnd, kMarkedRunsAt + 32u * kMarkWords)
VALUE(kResidualBlocks, kStageBlocks < 4u ? kStageBlocks : 4u)

FUNCTION uint mark_shift(uint blocks) { return highest_bit((blocks - 1u) / (16u * kMarkWords) | 1u); }

FUNCTION void clear_marks(Shared s) {
    for (uint word = kMarksAt + thread_index(); word < kMarksEnd; word += kThreads) WORD(s, word) = 0u;
    sync_group();
}

// `inputs` are the block of each token that this thread stages.
FUNCTION void mark_residuals(Shared s, uint blocks, uint block, IN_OUT(Activations, inputs, kLoadsX)) {
    uint found = 0u;
    UNROLL for (uint i = 0u; i < kLoadsX; ++i) found |= has_residual(inputs[i].scale) ? 1u << i : 0u;
    if (found == 0u) return;
    uint token = thread_index() / kStageBlocks;
    ROLLED for (; found != 0u; token += kThreads / kStageBlocks, found >>= 1) {
        if ((found & 1u) == 0u || block >= blocks) continue;
        uint mark = block >> mark_shift(blocks);
        or_atomically(s, kMarksAt + mark / 32u, 1u << (mark % 32u));
        or_atomically(s, kMarkedRunsAt + mark, 1u << (token / kRunTokens % 32u));
    }
}

// The first marked block from `block` on. Where there is none, `blocks` or more.
FUNCTION uint next_marked(Shared s, uint blocks, uint block) {
    uint shift = mark_shift(blocks);
    ROLLED for (; block < blocks; block = (((block >> shift) | 31u) + 1u) << shift) {
        uint mark = block >> shift;
        uint rest = WORD(s, kMarksAt + mark / 32u) >> (mark % 32u);
        if (rest != 0u) return most(block, (mark + count_bits(~rest & (rest - 1u))) << shift);
    }
    return block;
}

// Most tiles have none, and are spared the loop.
FUNCTION uint first_marked(Shared s, uint blocks) {
    uint marks = 0u;
    UNROLL for (uint i = 0u; i < kMarkWords; ++i) marks |= WORD(s, kMarksAt + i);
    return marks != 0u ? next_marked(s, blocks, 0u) : blocks;
}

// A bit for each of this warp's runs.
FUNCTION uint marked_runs(Shared s, uint blocks, uint block) {
    uint all = WORD(s, kMarkedRunsAt + (block >> mark_shift(blocks)));
    uint runs = 0u;
    UNROLL for (uint turn = 0u; turn < kRuns; ++turn) {
        runs |= ((all >> ((turn * kRoundTokens + warp_token()) / kRunTokens % 32u)) & 1u) << turn;
    }
    return runs;
}

// Further stages, which are made of the marked blocks.
FUNCTION void add_residuals(Params own, Shared s, Source source, IN_OUT(Row, input_rows, kLoadsX), uint runs,
                            uint2 places, IN_OUT(float, sums, kSums) RUN_IMAGES) {
    uint thread = thread_index();
    uint channel = thread % kTileN;
    ROLLED for (uint next = first_marked(s, own.blocks); next < own.blocks;) {
        uint count = 0u;
        uint wanted = 0u;  // four bits for each block
        uint x_block = next;
        Loaded records[kLoadsW];
        UNROLL for (uint slot = 0u; slot < kResidualBlocks; ++slot) {
            if (next >= own.blocks) break;
            if (slot % kBlocksW == thread / kTileN) records[slot / kBlocksW] = load_block(source, next);
            if (slot == thread % kStageBlocks) x_block = next;
            wanted |= (marked_runs(s, own.blocks, next) & ((1u << runs) - 1u)) << (4u * slot);
            next = next_marked(s, own.blocks, next + 1u);
            count += 1u;
        }
        Activations inputs[kLoadsX];
        UNROLL for (uint i = 0u; i < kLoadsX; ++i) inputs[i] = load_activations(residuals_of(input_rows[i]), x_block);
        UNROLL for (uint i = 0u; i < (kResidualBlocks + kBlocksW - 1u) / kBlocksW; ++i) {
            uint slot = thread / kTileN + i * kBlocksW;
            if (slot >= count) break;
            stage_weights(s, channel, channel_place(channel), slot, true, dequantize_block(source, records[i]));
        }
        UNROLL for (uint i = 0u; i < kLoadsX; ++i) {
            uint token = (thread + i * kThreads) / kStageBlocks;
            if (token < kTileM) stage_activations(s, token, token_place(token), thread % kStageBlocks, true, inputs[i]);
        }
        sync_group();
        ROLLED for (uint slot = 0u; slot < count; ++slot) {
            uint some = (wanted >> (4u * slot)) & 15u;
            if (some != 0u) multiply_some(s, slot, some, places, sums);
        }
        sync_group();
    }
}
