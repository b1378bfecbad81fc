find_package(doctest 2.4 REQUIRED)

add_library(jitccl_test_support STATIC support/main.cpp)
jitccl_expose(jitccl_test_support tests)
target_link_libraries(jitccl_test_support PUBLIC doctest::doctest jitccl_fmt Threads::Threads)
target_compile_definitions(jitccl_test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# jitccl_test_program(NAME SOURCES ... LIBRARIES ...) builds a doctest program.
function(jitccl_test_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE jitccl_test_support ${arg_LIBRARIES})
  # Tests spend their time in the library; optimising them only slows the build.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

# jitccl_test(NAME PROGRAM [ARGS...]) runs one under CTest.
function(jitccl_test name program)
  add_test(NAME ${name} COMMAND ${program} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

add_subdirectory(cache)
add_subdirectory(jit)
add_subdirectory(bootstrap)
add_subdirectory(fuzz)
add_subdirectory(fixtures)
add_subdirectory(runtime)
add_subdirectory(cluster)
add_subdirectory(sim)
add_subdirectory(drivers)
add_subdirectory(templates)
add_subdirectory(tools)
add_subdirectory(install)
if(JITCCL_BUILD_PYTHON)
  add_subdirectory(python)
endif()
