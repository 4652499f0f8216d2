# A function that an instruction set's unit shares with the linker could be picked for a processor without that set.
list(FILTER OBJECTS EXCLUDE REGEX "portable")
foreach(object IN LISTS OBJECTS)
    execute_process(COMMAND ${NM} --demangle --defined-only --extern-only ${object} OUTPUT_VARIABLE symbols
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
    if(functions OR NOT symbols MATCHES "kKernels")
        message(FATAL_ERROR "${object} must share its table and no function, but has:\n${symbols}")
    endif()
endforeach()
