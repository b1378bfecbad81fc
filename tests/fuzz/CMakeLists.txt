option(JITCCL_FUZZ "Have the target fuzzer, which needs clang; tools/fuzz.sh builds it" OFF)

jitccl_test_program(parsers_test SOURCES limits_test.cpp mutation_test.cpp parsers.cpp
                                 LIBRARIES jitccl_fixtures jitccl_runtime)
jitccl_test(parsers parsers_test)

if(NOT JITCCL_FUZZ)
  return()
endif()

# Only what the parsers reach is compiled. The linker drops the functions that need the rest.
file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}"
     "${PROJECT_SOURCE_DIR}/runtime/dispatch/*.cpp" "${PROJECT_SOURCE_DIR}/runtime/tuning/*.cpp")
list(APPEND sources
  cache/file_io.cpp cache/format.cpp cache/key.cpp jit/files.cpp jit/origin.cpp jit/target.cpp
  jit/text.cpp runtime/base/names.cpp runtime/bootstrap/wire.cpp)
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/")
add_executable(fuzzer libfuzzer.cpp parsers.cpp ${sources})
target_include_directories(fuzzer PRIVATE
  "$<TARGET_PROPERTY:jitccl_runtime,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(fuzzer PRIVATE jitccl_fixtures jitccl_fmt jitccl_json jitccl_xxhash)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzzer PRIVATE ${sanitizers} -O1 -gline-tables-only -UNDEBUG
                                      -D_GLIBCXX_ASSERTIONS -ffunction-sections -fdata-sections)
target_link_options(fuzzer PRIVATE ${sanitizers} -fuse-ld=lld LINKER:--gc-sections)
