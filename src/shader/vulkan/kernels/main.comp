// The words of the kernels' common language, in GLSL, around one kernel. Memory is reached through
// buffer device addresses, so there are no descriptors and no limit on a binding's size.
#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_GOOGLE_include_directive : require
#ifndef FLOAT_OPERANDS
#extension GL_EXT_spirv_intrinsics : require
#endif
#ifdef MATRIX_MMA
#pragma use_vulkan_memory_model
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#endif

#define CONSTANT(id, name) layout(constant_id = id) const uint name = 32u;
#define VALUE(name, value) const uint name = uint(value);
#define STRUCT(name) struct name
#define FUNCTION
#define IN_OUT(type, name, count) inout type name[count]
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]

#define Ptr uint64_t
#define NO_PTR 0ul
#define Wide uint64_t
#define uint2 uvec2
#define uint4 uvec4
#define float2 vec2
#define float4 vec4
#define make_uint2 uvec2
#define make_uint4 uvec4
#define make_float2 vec2
#define make_float4 vec4
#define to_float float
#define to_int int
#define to_uint uint
#define wide uint64_t
#define as_float uintBitsToFloat
#define as_uint floatBitsToUint
#define fabs abs
#define round_even roundEven

#include "interface.inc"

uint count_bits(uint bits) { return uint(bitCount(bits)); }
uint highest_bit(uint bits) { return uint(findMSB(bits)); }
float convert_f16(uint bits) { return unpackHalf2x16(bits).x; }

// A device need not fuse this, but it must treat every such operation alike.
float fused(float a, float b, float c) {
    precise float result = fma(a, b, c);
    return result;
}

// Every second byte of the eight, from byte `first` on, which is 0 or 1.
uint alternate_bytes(uint low, uint high, uint first) {
    uvec2 kept = (uvec2(low, high) >> (8u * first)) & 0x00ff00ffu;
    kept |= kept >> 8;
    return (kept.x & 0xffffu) | (kept.y << 16);
}

#if defined(EMULATED_DOT)
int dot_bytes(uint a, uint b, int sum) {
    UNROLL for (int i = 0; i < 32; i += 8) sum += bitfieldExtract(int(a), i, 8) * bitfieldExtract(int(b), i, 8);
    return sum;
}
#elif !defined(FLOAT_OPERANDS)
// OpSDot on packed bytes, spelled out for compilers that are older than its GLSL extension.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);
int dot_bytes(uint a, uint b, int sum) { return signed_dot(a, b, 0) + sum; }
#endif

// ---- Device memory

#define DECLARE_BITS(In, Out, type, bytes) \
    layout(buffer_reference, std430, buffer_reference_align = bytes) readonly buffer In { type value; }; \
    layout(buffer_reference, std430, buffer_reference_align = bytes) writeonly buffer Out { type value; };
DECLARE_BITS(In16, Out16, uint16_t, 2)
DECLARE_BITS(In32, Out32, uint, 4)
DECLARE_BITS(In64, Out64, uvec2, 8)
DECLARE_BITS(In128, Out128, uvec4, 16)

bool given(Ptr at) { return at != 0ul; }
uint low_bits(Ptr at) { return uint(at); }
uint load16(Ptr at) { return uint(In16(at).value); }
uint load8(Ptr at) { return (load16(at & ~1ul) >> (uint(at) % 2u * 8u)) & 255u; }
uint load32(Ptr at) { return In32(at).value; }
uvec2 load64(Ptr at) { return In64(at).value; }
uvec4 load128(Ptr at) { return In128(at).value; }
void store16(Ptr at, uint value) { Out16(at).value = uint16_t(value); }
void store32(Ptr at, uint value) { Out32(at).value = value; }
void store64(Ptr at, uvec2 value) { Out64(at).value = value; }
void store128(Ptr at, uvec4 value) { Out128(at).value = value; }

// For words that several of a group's threads write, with sync_memory between.
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer GroupWord { uint value; };
void store_for_group(Ptr at, uint value) { GroupWord(at).value = value; }
void raise_for_group(Ptr at, uint value) { atomicMax(GroupWord(at).value, value); }
uint load_for_group(Ptr at) { return GroupWord(at).value; }

// ---- The group and its shared memory. OpenCL has to pass that around, and here a Shared is a dummy.

layout(local_size_x_id = 0) in;

uint thread_index() { return gl_LocalInvocationID.x; }
uint group_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
void sync_group() { barrier(); }
void end_group() {}
void sync_memory() {
    groupMemoryBarrier();
    barrier();
}

#define Shared uint
shared vec2 shared_pairs[kPairCount];
shared uint shared_words[kWordCount];
#define PAIR(s, index) shared_pairs[index]
#define WORD(s, index) shared_words[index]
uint add_atomically(Shared s, uint index, uint value) { return atomicAdd(shared_words[index], value); }
void or_atomically(Shared s, uint index, uint value) { atomicOr(shared_words[index], value); }
void raise_atomically(Shared s, uint index, uint value) { atomicMax(shared_words[index], value); }

// A matrix can be loaded only from the start of an array's element, so one that is 8 bytes deep needs smaller elements.
#ifdef SHALLOW_MATRICES
#define CELL_WORDS 2u
shared uvec2 shared_cells[2u * kQuadCount];
uvec4 load_quad(Shared s, uint index) { return uvec4(shared_cells[2u * index], shared_cells[2u * index + 1u]); }
void store_quad(Shared s, uint index, uvec4 value) {
    shared_cells[2u * index] = value.xy;
    shared_cells[2u * index + 1u] = value.zw;
}
#else
#define CELL_WORDS 4u
shared uvec4 shared_cells[kQuadCount];
uvec4 load_quad(Shared s, uint index) { return shared_cells[index]; }
void store_quad(Shared s, uint index, uvec4 value) { shared_cells[index] = value; }
#endif
// Words are counted from a quad, so that a constant quad folds into the instruction.
#define QUAD_WORD(quad, word) shared_cells[4u / CELL_WORDS * quad + word / CELL_WORDS][word % CELL_WORDS]
float load_from_quads(Shared s, uint quad, uint word) { return as_float(QUAD_WORD(quad, word)); }
void store_in_quads(Shared s, uint quad, uint word, float value) { QUAD_WORD(quad, word) = as_uint(value); }

#define RUN_IMAGES  // only OpenCL has them
#define IMAGE_NAMES
#include "kernel.inc"

layout(push_constant, std430) uniform PushConstants { Params params; };

void main() { run(params, 0u); }
