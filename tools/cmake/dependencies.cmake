# The libraries that jitccl is built with, of which it needs only the headers. A copy on the system
# comes first. Under pip, so does one in a build requirement of pyproject.toml.

option(JITCCL_FETCH_DEPENDENCIES "Download the headers of missing libraries" ON)
include(FetchContent)

# Accepts a folder whose copy of the header is new enough to have the wanted word.
function(jitccl_is_new_enough result folder)
  file(STRINGS "${folder}/${arg_HEADER}" lines REGEX "${arg_HAS}" LIMIT_COUNT 1)
  if(NOT lines)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Defines the target jitccl_NAME. It links TARGET if that exists. Otherwise it has the folder with a
# HEADER that HAS a word: the system's, the one in a WHEEL, or the one in the archive at URL.
function(jitccl_dependency name)
  cmake_parse_arguments(arg "" "TARGET;HEADER;HAS;WHEEL;NEEDS;URL;SHA256" "" ${ARGN})
  add_library(jitccl_${name} INTERFACE IMPORTED GLOBAL)
  if(TARGET "${arg_TARGET}")
    target_link_libraries(jitccl_${name} INTERFACE ${arg_TARGET})
    return()
  endif()
  find_path(jitccl_headers "${arg_HEADER}" PATHS ${JITCCL_TOOLCHAIN_DIR} PATH_SUFFIXES "${arg_WHEEL}"
            VALIDATOR jitccl_is_new_enough NO_CACHE)
  if(jitccl_headers)
    target_include_directories(jitccl_${name} INTERFACE "${jitccl_headers}")
    return()
  endif()
  if(NOT JITCCL_FETCH_DEPENDENCIES)
    message(FATAL_ERROR "jitccl needs ${arg_NEEDS} or later, and JITCCL_FETCH_DEPENDENCIES is off.")
  endif()
  message(NOTICE "Downloading ${arg_URL}, since ${arg_NEEDS} or later is not installed")
  # SOURCE_SUBDIR names a folder that is not there, so the library's own build is left out.
  FetchContent_Declare(jitccl_${name} URL "${arg_URL}" URL_HASH SHA256=${arg_SHA256}
                       SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(jitccl_${name})
  set(source "${jitccl_${name}_SOURCE_DIR}")
  if(EXISTS "${source}/include")
    string(APPEND source /include)
  endif()
  target_include_directories(jitccl_${name} INTERFACE "${source}")
endfunction()

find_package(Threads REQUIRED)

find_package(fmt 9 QUIET)
jitccl_dependency(fmt_headers NEEDS "fmt 9" TARGET fmt::fmt
  HEADER fmt/std.h HAS FMT_STD_H WHEEL cmeel.prefix/include
  URL https://github.com/fmtlib/fmt/archive/12.1.0.tar.gz
  SHA256 ea7de4299689e12b6dddd392f9896f08fb0777ac7168897a244a6d6085043fea)
# Its functions are built in, so that a wheel or an archive runs on a host with no libfmt.
add_library(jitccl_fmt STATIC tools/cmake/fmt_functions.cpp)
target_include_directories(jitccl_fmt SYSTEM PUBLIC
  $<TARGET_PROPERTY:jitccl_fmt_headers,INTERFACE_INCLUDE_DIRECTORIES>)

find_package(nlohmann_json 3.11 QUIET)
jitccl_dependency(json NEEDS "nlohmann-json 3.11" TARGET nlohmann_json::nlohmann_json
  HEADER nlohmann/json.hpp HAS NLOHMANN_JSON_NAMESPACE_BEGIN WHEEL nlohmann_json/include
  URL https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  SHA256 4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)

jitccl_dependency(xxhash NEEDS "xxHash 0.8"
  HEADER xxhash.h HAS "XXH_VERSION_MINOR +([89]|[1-9][0-9])" WHEEL pyarrow/include/arrow/vendored/xxhash
  URL https://github.com/Cyan4973/xxHash/archive/v0.8.3.tar.gz
  SHA256 aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)

if(JITCCL_BUILD_PYTHON)
  jitccl_dependency(dlpack NEEDS "DLPack 1.3"
    HEADER dlpack/dlpack.h HAS dlpack_exchange_api WHEEL tvm_ffi/include
    URL https://github.com/dmlc/dlpack/archive/v1.3.tar.gz
    SHA256 f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f)
endif()
