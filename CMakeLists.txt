cmake_minimum_required(VERSION 3.25)
project(jitccl VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Multi-GPU communication kernels, generated at first call")

option(JITCCL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(JITCCL_WERROR "Treat compiler warnings as errors" OFF)
set(JITCCL_TOOLCHAIN_DIR "${PROJECT_SOURCE_DIR}/.toolchain" CACHE PATH
    "Where tools/setup.sh puts compilers; searched after the system's own places")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-unknown-pragmas
                    $<$<BOOL:${JITCCL_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

include(tools/cmake/layers.cmake)
add_subdirectory(cache)
add_subdirectory(jit)
add_subdirectory(runtime)
add_subdirectory(tools)

if(JITCCL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
