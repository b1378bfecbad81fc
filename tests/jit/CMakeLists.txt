# A stand-in for NVRTC, in two builds, installed as a pip wheel is: off the loader's path.
add_library(fake_nvrtc_builtins SHARED fake_nvrtc.cpp)
set_target_properties(fake_nvrtc_builtins PROPERTIES OUTPUT_NAME nvrtc-builtins SOVERSION 12.99)
add_library(fake_nvrtc MODULE fake_nvrtc.cpp)
add_library(fake_nvrtc_patched MODULE fake_nvrtc.cpp)
target_compile_definitions(fake_nvrtc_patched PRIVATE PATCHED)
target_link_options(fake_nvrtc PRIVATE LINKER:--build-id=none)
target_link_options(fake_nvrtc_patched PRIVATE LINKER:--build-id=none)

jitccl_test_program(jit_test
  SOURCES words_test.cpp jit_test.cpp compilers_test.cpp
  LIBRARIES jitccl_jit ${CMAKE_DL_LIBS})
add_dependencies(jit_test fake_nvrtc fake_nvrtc_patched fake_nvrtc_builtins)
target_compile_definitions(jit_test PRIVATE
  JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}"
  JITCCL_TEMPLATES_DIR="${PROJECT_SOURCE_DIR}/templates"
  FAKE_NVRTC="$<TARGET_FILE:fake_nvrtc>"
  FAKE_NVRTC_PATCHED="$<TARGET_FILE:fake_nvrtc_patched>")

jitccl_test(jit jit_test --test-suite-exclude=compilers)
jitccl_test(jit_compilers jit_test --test-suite=compilers)
