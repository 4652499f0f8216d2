# A script: writes OUTPUT, a C++ file in which the function FUNCTION of embedded.hpp returns the contents of FILES.
set(arrays "")
set(entries "")
foreach(path IN LISTS FILES)
    get_filename_component(name ${path} NAME)
    string(MAKE_C_IDENTIFIER ${name} array)
    file(SIZE ${path} size)
    file(READ ${path} bytes HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
    string(APPEND arrays "alignas(4) constexpr char ${array}[] = \"${bytes}\";\n")
    string(APPEND entries "    {\"${name}\", {${array}, ${size}}},\n")
endforeach()
file(WRITE ${OUTPUT} "// NOLINTBEGIN\n#include \"shader/runtime/embedded.hpp\"\nnamespace moeblas::impl::shader {\n${arrays}"
                     "constexpr EmbeddedFile kFiles[] = {\n${entries}};\n"
                     "std::span<const EmbeddedFile> ${FUNCTION}() { return kFiles; }\n}\n// NOLINTEND\n")
