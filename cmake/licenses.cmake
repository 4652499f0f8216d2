# Gathers the licences of what is compiled into the binaries, from the packages that this build uses, in the build
# folder's licenses/. Archives and wheels carry that folder.
set(MOEBLAS_LICENSES ${PROJECT_BINARY_DIR}/licenses)
file(REMOVE_RECURSE ${MOEBLAS_LICENSES})

# Takes the file in MOEBLAS_LICENSE_<name>, or else the first that matches one of the patterns.
function(moeblas_copy_license name folder)
    foreach(pattern IN ITEMS ${MOEBLAS_LICENSE_${name}} ${ARGN})
        file(GLOB found LIST_DIRECTORIES OFF ${pattern})
        if(found)
            list(GET found 0 found)
            configure_file(${found} ${folder}/${name}.txt COPYONLY NO_SOURCE_PERMISSIONS)
            return()
        endif()
    endforeach()
    message(WARNING "moeblas: found no licence of ${name}. Before you publish this build, name it in MOEBLAS_LICENSE_${name}")
endfunction()

# For a library whose header opens with its whole licence.
function(moeblas_extract_license name folder header)
    file(READ ${header} text LIMIT 4000)
    string(FIND "${text}" "*/" end)
    string(SUBSTRING "${text}" 0 ${end} text)
    file(WRITE ${folder}/${name}.txt "${text}*/\n")
endfunction()

# For a CMake package, which vcpkg, Debian and other distributions each keep in a place of their own.
function(moeblas_copy_package_license package debian_name other_names)
    set(patterns ${${package}_DIR}/copyright)
    foreach(prefix IN ITEMS ${${package}_DIR}/../../.. ${${package}_DIR}/../../../..)
        list(APPEND patterns ${prefix}/share/doc/${debian_name}/copyright)
        foreach(other IN LISTS other_names)
            list(APPEND patterns ${prefix}/share/licenses/${other}/LICENSE*)
        endforeach()
    endforeach()
    moeblas_copy_license(${package} ${MOEBLAS_LICENSES} ${patterns})
endfunction()

if(SKBUILD AND MOEBLAS_PREBUILT)
    file(COPY ${MOEBLAS_PREBUILT}/licenses DESTINATION ${PROJECT_BINARY_DIR})
    return()
endif()

get_target_property(headers fmt::fmt-header-only INTERFACE_INCLUDE_DIRECTORIES)
find_file(MOEBLAS_FMT_HEADER fmt/format.h PATHS ${headers} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
moeblas_extract_license(fmt ${MOEBLAS_LICENSES} ${MOEBLAS_FMT_HEADER})
moeblas_copy_package_license(nlohmann_json nlohmann-json3-dev "nlohmann?json*;json-devel")
if(MOEBLAS_CLI)
    moeblas_copy_package_license(CLI11 libcli11-dev "cli11*")
endif()
if(TARGET moeblas_cuda)
    # The compiler itself says where that is: the nvcc on the path may be a script that lies elsewhere.
    get_directory_property(toolkit DIRECTORY src/cuda DEFINITION CMAKE_CUDA_COMPILER_TOOLKIT_ROOT)
    moeblas_copy_license(cuda ${MOEBLAS_LICENSES} ${toolkit}/EULA.txt ${toolkit}/*/nvidia_cuda_runtime*/licenses/License.txt
                         /usr/share/doc/cuda-cudart*/copyright /usr/share/doc/nvidia-cuda-dev/copyright)
endif()

# The codebooks of the IQ types are ggml's, whose terms are the same as ours.
file(READ ${PROJECT_SOURCE_DIR}/LICENSE terms)
string(REGEX REPLACE "Copyright \\(c\\)[^\n]*" "Copyright (c) 2023 Georgi Gerganov" terms "${terms}")
file(WRITE ${MOEBLAS_LICENSES}/ggml.txt "${terms}")
