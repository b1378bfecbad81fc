# Precompiles precompiled.hpp for the project's targets. CMAKE_DISABLE_PRECOMPILE_HEADERS turns that
# off, which suits ccache. A compiler takes such a header only with the options that made it, so
# there is one for optimised targets and one for those with -O0.

set(empty "${PROJECT_BINARY_DIR}/precompiled.cpp")
file(CONFIGURE OUTPUT "${empty}" CONTENT "")
foreach(kind optimised plain)
  add_library(jitccl_pch_${kind} OBJECT EXCLUDE_FROM_ALL "${empty}")
  target_link_libraries(jitccl_pch_${kind} PRIVATE jitccl_fmt Threads::Threads)
  target_precompile_headers(jitccl_pch_${kind} PRIVATE "${CMAKE_CURRENT_LIST_DIR}/precompiled.hpp")
endforeach()
target_compile_options(jitccl_pch_plain PRIVATE -O0)

# Gives the header to the targets of FOLDER and of those below it.
function(jitccl_precompile folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  # These must compile as a user's program does, or have options of their own.
  list(FILTER targets EXCLUDE REGEX
       "^(example_|install_|fake_|nanobind|jitccl_(pch_|fmt$|python$)|fuzzer$|test_mpi$)")
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type MATCHES "INTERFACE|UTILITY")
      continue()
    endif()
    get_target_property(options ${target} COMPILE_OPTIONS)
    if(-O0 IN_LIST options)
      target_precompile_headers(${target} REUSE_FROM jitccl_pch_plain)
    else()
      target_precompile_headers(${target} REUSE_FROM jitccl_pch_optimised)
    endif()
    # A program would otherwise get -fPIE, and the header has -fPIC.
    target_compile_options(${target} PRIVATE -fPIC)
    target_link_libraries(${target} PRIVATE jitccl_fmt Threads::Threads)
  endforeach()
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    jitccl_precompile("${child}")
  endforeach()
endfunction()

jitccl_precompile("${PROJECT_SOURCE_DIR}")
