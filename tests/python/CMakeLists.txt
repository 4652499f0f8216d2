# pytest runs the tests here. This is the one program that they need besides the command.
set(llama ${PROJECT_SOURCE_DIR}/.deps/llama)
if(EXISTS ${llama}/include/llama.h AND NOT CMAKE_CROSSCOMPILING)
    add_executable(llama_blocks llama_blocks.cpp)
    target_include_directories(llama_blocks SYSTEM PRIVATE ${llama}/include)
    target_link_libraries(llama_blocks PRIVATE ${llama}/lib/libllama.so ${llama}/lib/libggml-base.so)
    # An old-style run path also serves the libraries' own needs, among them a newer libstdc++ than the system's.
    target_link_options(llama_blocks PRIVATE LINKER:--allow-shlib-undefined,--disable-new-dtags)
endif()
