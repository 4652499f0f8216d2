// The engine on KHR cooperative matrices of int8; mma_lanes.inc says what an engine is. A team is a subgroup.

#define Left coopmat<int8_t, gl_ScopeSubgroup, kFragmentChannels, kFragmentDepth, gl_MatrixUseA>
#define Right coopmat<int8_t, gl_ScopeSubgroup, kFragmentDepth, kFragmentTokens, gl_MatrixUseB>
#define Dots coopmat<int, gl_ScopeSubgroup, kFragmentChannels, kFragmentTokens, gl_MatrixUseAccumulator>
#define START_DOTS(value) Dots(value)
#define DOT_AT(dots, element) dots[element]
#define multiply coopMatMulAdd

VALUE(kQuadCells, 4u / CELL_WORDS)
VALUE(kPartCells, kFragmentDepth / 4u / CELL_WORDS)

uint team_index() { return gl_SubgroupID; }
uint lane_index() { return gl_SubgroupInvocationID; }

Left load_left(Shared s, uint at, uint stride, uint part) {
    Left left;
    coopMatLoad(left, shared_cells, at * kQuadCells + part * kPartCells, stride * kQuadCells,
        gl_CooperativeMatrixLayoutRowMajor);
    return left;
}

Right load_right(Shared s, uint at, uint stride, uint part) {
    Right right;
    coopMatLoad(right, shared_cells, at * kQuadCells + part * kPartCells, stride * kQuadCells,
        gl_CooperativeMatrixLayoutColumnMajor);
    return right;
}
