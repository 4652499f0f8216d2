# pytest runs the tests here. These are the programs that they need besides the command.
function(add_llama_program name source prefix)
    if(EXISTS ${prefix}/include/llama.h AND NOT CMAKE_CROSSCOMPILING)
        add_executable(${name} ${source})
        target_include_directories(${name} SYSTEM PRIVATE ${prefix}/include)
        target_link_libraries(${name} PRIVATE ${prefix}/lib/libllama.so ${prefix}/lib/libggml-base.so)
        # An old-style run path also serves the libraries' own needs, among them a newer libstdc++ than the system's.
        target_link_options(${name} PRIVATE LINKER:--allow-shlib-undefined,--disable-new-dtags)
    endif()
endfunction()

add_llama_program(llama_blocks llama_blocks.cpp ${PROJECT_SOURCE_DIR}/.deps/llama)
add_llama_program(llama1_blocks llama_blocks.cpp ${PROJECT_SOURCE_DIR}/.deps/llama1/python)
add_llama_program(llama1_tensors llama_tensors.cpp ${PROJECT_SOURCE_DIR}/.deps/llama1/python)
if(TARGET llama1_blocks)
    target_compile_options(llama1_blocks PRIVATE -Wno-deprecated-declarations)  # b9222 has only the older batch
endif()
