moeblas_add_layer(cpu plans.cpp
                  compat/compat.cpp compat/loaders.cpp compat/strided_gemm.cpp
                  gemm/inputs.cpp gemm/macro_kernel.cpp gemm/operands.cpp gemm/pass.cpp gemm/scheduler.cpp
                  gemm/transposed.cpp
                  moe/combiner.cpp moe/routing.cpp
                  pack/fast_paths.cpp pack/grid_tables.cpp pack/packing.cpp pack/transposition.cpp pack/weights.cpp
                  runtime/device.cpp runtime/instruction_sets.cpp runtime/threads.cpp)
# The Q8_1 quantizer rounds each product before it rounds to an integer.
set_source_files_properties(compat/compat.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

set(known portable avx2 avx_vnni avx512 neon neon_i8mm)
set(MOEBLAS_CPU_SETS ${known} CACHE STRING "The CPU's kernels to build, where they suit the target")
foreach(name IN LISTS MOEBLAS_CPU_SETS)
    if(NOT name IN_LIST known)
        message(FATAL_ERROR "MOEBLAS_CPU_SETS names ${name}, which is none of ${known}")
    endif()
endforeach()

# Only this unit may use the set's instructions. It is optimized in every build, so that it holds no copy of a shared
# inline function for the linker to pick, and fuses only the multiply-adds that it asks for, so that tiles agree.
function(moeblas_add_instruction_set name)
    if(NOT name IN_LIST MOEBLAS_CPU_SETS AND NOT name STREQUAL "portable")
        return()
    endif()
    target_sources(moeblas_cpu PRIVATE isa/${name}.cpp)
    string(TOUPPER MOEBLAS_WITH_${name} built)
    set_property(SOURCE runtime/instruction_sets.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${built})
    set(optimization -O2)
    if(MOEBLAS_SANITIZE)
        set(optimization -fno-sanitize=alignment,function -fno-sanitize-address-use-after-scope)
    endif()
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${optimization};-ffp-contract=off;${ARGN}")
endfunction()

target_compile_definitions(moeblas_cpu PRIVATE $<$<BOOL:${MOEBLAS_SANITIZE}>:MOEBLAS_SANITIZE>)

moeblas_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    moeblas_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
    moeblas_add_instruction_set(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
    moeblas_add_instruction_set(avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
    # GCC would hoist a whole step's loads ahead of its products, and spill them.
    set(keep_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
    moeblas_add_instruction_set(neon -march=armv8.2-a+dotprod ${keep_order})
    moeblas_add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm ${keep_order})
endif()
