// The words of collective.inc, where the tier has subgroups. All of a subgroup's lanes call each together.

#if defined(TIER_DOT) && (defined(cl_khr_subgroups) || defined(__opencl_c_subgroups) || defined(cl_intel_subgroups))
#define HAS_SUBGROUPS
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

// Only the last subgroup may be short.
#define subgroup_width get_max_sub_group_size
#define subgroup_count get_num_sub_groups
#define subgroup_index get_sub_group_id
#define subgroup_lane get_sub_group_local_id
FUNCTION bool is_last_lane() { return subgroup_lane() + 1u == get_sub_group_size(); }
#define subgroup_largest sub_group_reduce_max
#define subgroup_sum sub_group_reduce_add
#define subgroup_running_sum sub_group_scan_inclusive_add

#elif defined(TIER_PTX)
#define HAS_SUBGROUPS

FUNCTION uint subgroup_width() { return 32u; }
FUNCTION uint subgroup_count() { return kThreads / 32u; }
FUNCTION uint subgroup_index() { return thread_index() / 32u; }
FUNCTION uint subgroup_lane() { return thread_index() % 32u; }
FUNCTION bool is_last_lane() { return subgroup_lane() == 31u; }

// The value of the lane that many below, or 0 if there is none.
FUNCTION uint from_below(uint value, uint lanes) {
    asm volatile("shfl.sync.up.b32 %0, %0, %1, 0, 0xffffffff;" : "+r"(value) : "r"(lanes));
    return subgroup_lane() >= lanes ? value : 0u;
}

// These two are whole only in the last lane.
FUNCTION uint subgroup_largest(uint value) {
    UNROLL for (uint lanes = 1u; lanes < 32u; lanes *= 2u) value = max(value, from_below(value, lanes));
    return value;
}

FUNCTION float subgroup_sum(float value) {
    UNROLL for (uint lanes = 1u; lanes < 32u; lanes *= 2u) value += as_float(from_below(as_uint(value), lanes));
    return value;
}

FUNCTION uint subgroup_running_sum(uint value) {
    UNROLL for (uint lanes = 1u; lanes < 32u; lanes *= 2u) value += from_below(value, lanes);
    return value;
}
#endif
