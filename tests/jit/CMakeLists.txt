# A stand-in for NVRTC, in three builds, installed as a pip wheel is: off the loader's path.
add_library(fake_nvrtc_builtins SHARED fake_nvrtc.cpp)
set_target_properties(fake_nvrtc_builtins PROPERTIES OUTPUT_NAME nvrtc-builtins SOVERSION 12.99)
add_library(fake_nvrtc13_builtins SHARED fake_nvrtc.cpp)
set_target_properties(fake_nvrtc13_builtins PROPERTIES OUTPUT_NAME nvrtc-builtins SUFFIX .so.13.99)
add_library(fake_nvrtc13 MODULE fake_nvrtc.cpp)
target_compile_definitions(fake_nvrtc13 PRIVATE OF_CUDA_13)
add_library(fake_nvrtc MODULE fake_nvrtc.cpp)
add_library(fake_nvrtc_patched MODULE fake_nvrtc.cpp)
target_compile_definitions(fake_nvrtc_patched PRIVATE PATCHED)
target_link_options(fake_nvrtc PRIVATE LINKER:--build-id=none)
target_link_options(fake_nvrtc_patched PRIVATE LINKER:--build-id=none)

add_library(fake_hiprtc MODULE fake_hiprtc.cpp)
add_library(fake_comgr MODULE fake_hiprtc.cpp)
set_target_properties(fake_hiprtc PROPERTIES OUTPUT_NAME hiprtc SUFFIX .so.6.4.0)
set_target_properties(fake_comgr PROPERTIES OUTPUT_NAME amd_comgr SUFFIX .so.3)

jitccl_test_program(jit_test
  SOURCES words_test.cpp jit_test.cpp compilers_test.cpp
  LIBRARIES jitccl_jit ${CMAKE_DL_LIBS})
add_dependencies(jit_test fake_nvrtc fake_nvrtc_patched fake_nvrtc_builtins fake_nvrtc13
                 fake_nvrtc13_builtins fake_hiprtc fake_comgr)
target_compile_definitions(jit_test PRIVATE
  JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}"
  JITCCL_TEMPLATES_DIR="${PROJECT_SOURCE_DIR}/templates"
  FAKE_NVRTC="$<TARGET_FILE:fake_nvrtc>"
  FAKE_HIPRTC="$<TARGET_FILE:fake_hiprtc>"
  FAKE_NVRTC13="$<TARGET_FILE:fake_nvrtc13>"
  FAKE_NVRTC_PATCHED="$<TARGET_FILE:fake_nvrtc_patched>")

jitccl_test(jit jit_test --test-suite-exclude=compilers)
jitccl_test(jit_compilers jit_test --test-suite=compilers)
