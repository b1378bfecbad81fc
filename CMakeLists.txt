cmake_minimum_required(VERSION 3.25)
project(jitccl VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Multi-GPU communication kernels, generated at first call")

option(JITCCL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(JITCCL_BUILD_EXAMPLES "Build the examples and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(JITCCL_BUILD_PYTHON "Build the Python module; it needs nanobind" OFF)
option(JITCCL_INSTALL "Have install rules" ${PROJECT_IS_TOP_LEVEL})
option(JITCCL_WERROR "Treat compiler warnings as errors" OFF)
set(JITCCL_TOOLCHAIN_DIR "${PROJECT_SOURCE_DIR}/.toolchain" CACHE PATH
    "Where tools/setup.sh puts compilers; searched after the system's own places")
if(SKBUILD)
  # pip builds in a temporary folder, whose name anyone could take later.
  set(JITCCL_TOOLCHAIN_DIR "")
elseif(PROJECT_IS_TOP_LEVEL)
  # A process has one libstdc++. Where the ROCm that tools/setup.sh fetched needs a newer one than
  # the compiler's, the script links it into this folder, for the programs in the build tree.
  set(CMAKE_BUILD_RPATH "${JITCCL_TOOLCHAIN_DIR}/cxx")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# The time is spent on the GPU, and -O3 only makes the build longer.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

set(JITCCL_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-unknown-pragmas
                    $<$<BOOL:${JITCCL_WERROR}>:-Werror>)
add_compile_options(${JITCCL_WARNINGS} -fno-semantic-interposition)

set(JITCCL_SANITIZE "" CACHE STRING "Sanitizers of the host code, such as address,undefined")
if(JITCCL_SANITIZE)
  add_compile_options(-fsanitize=${JITCCL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${JITCCL_SANITIZE})
endif()

include(tools/cmake/dependencies.cmake)
include(tools/cmake/layers.cmake)

add_subdirectory(cache)
add_subdirectory(jit)
add_subdirectory(runtime)
add_subdirectory(tools)
if(SKBUILD)
  install(TARGETS jitccl_cli RUNTIME DESTINATION jitccl/bin)
elseif(JITCCL_INSTALL)
  include(tools/cmake/install.cmake)
endif()

if(JITCCL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(tools/cmake/precompiled.cmake)
