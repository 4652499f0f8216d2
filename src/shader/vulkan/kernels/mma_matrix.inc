// The MMA on KHR cooperative matrices of int8; mma_lanes.inc says what an MMA defines. A warp is a subgroup.

#define FragmentW coopmat<int8_t, gl_ScopeSubgroup, kFragmentN, kFragmentK, gl_MatrixUseA>
#define FragmentX coopmat<int8_t, gl_ScopeSubgroup, kFragmentK, kFragmentM, gl_MatrixUseB>
#define Dots coopmat<int, gl_ScopeSubgroup, kFragmentN, kFragmentM, gl_MatrixUseAccumulator>
#define START_DOTS(value) Dots(value)
#define DOT_AT(dots, element) dots[element]
#define multiply coopMatMulAdd

VALUE(kQuadCells, 4u / CELL_WORDS)
VALUE(kPartCells, kFragmentK / 4u / CELL_WORDS)

uint warp_index() { return gl_SubgroupID; }
uint lane_index() { return gl_SubgroupInvocationID; }

FragmentW load_w(Shared s, uint at, uint stride, uint part) {
    FragmentW w;
    coopMatLoad(w, shared_cells, at * kQuadCells + part * kPartCells, stride * kQuadCells,
        gl_CooperativeMatrixLayoutRowMajor);
    return w;
}

FragmentX load_x(Shared s, uint at, uint stride, uint part) {
    FragmentX x;
    coopMatLoad(x, shared_cells, at * kQuadCells + part * kPartCells, stride * kQuadCells,
        gl_CooperativeMatrixLayoutColumnMajor);
    return x;
}
