add_library(fake_hip_objects OBJECT fake_hip.cpp fake_hip_memory.cpp fake_hip_streams.cpp)
target_compile_options(fake_hip_objects PRIVATE -O0)
# It takes headers from these, and no code.
target_include_directories(fake_hip_objects PRIVATE
  $<TARGET_PROPERTY:jitccl_runtime,INCLUDE_DIRECTORIES>
  $<TARGET_PROPERTY:jitccl_test_support,INCLUDE_DIRECTORIES>)

# A stand-in for the HIP runtime that lacks the symbols that match HIDDEN.
function(fake_hip name hidden)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ local: ${hidden}; };\n")
  add_library(${name} MODULE $<TARGET_OBJECTS:fake_hip_objects>)
  target_link_options(${name} PRIVATE "LINKER:--version-script=${script}" LINKER:--no-undefined)
  string(TOUPPER ${name} macro)
  target_compile_definitions(test_drivers PRIVATE ${macro}="$<TARGET_FILE:${name}>")
  add_dependencies(test_drivers ${name})
endfunction()

jitccl_test_program(test_drivers
  SOURCES fixture.cpp hip_test.cpp hip_fault_test.cpp hip_process_test.cpp hip_abi_test.cpp
          hip_tune_test.cpp cuda_abi_test.cpp cublas_abi_test.cpp nccl_abi_test.cpp
          links_test.cpp ../tools/program.cpp
  LIBRARIES jitccl_harness jitccl_json)
target_compile_definitions(test_drivers PRIVATE JITCCL_PROGRAM="$<TARGET_FILE:jitccl_cli>"
                                                JITCCL_DEVICE_DIR="${PROJECT_SOURCE_DIR}/runtime/device")
add_dependencies(test_drivers jitccl_cli)
add_library(fake_nvml MODULE fake_nvml.cpp)
target_include_directories(fake_nvml PRIVATE $<TARGET_PROPERTY:jitccl_runtime,INCLUDE_DIRECTORIES>)
target_compile_definitions(test_drivers PRIVATE FAKE_NVML="$<TARGET_FILE:fake_nvml>")
add_dependencies(test_drivers fake_nvml)
if(EXISTS "${JITCCL_TOOLCHAIN_DIR}/nvml/nvml.h")
  set_source_files_properties(links_test.cpp PROPERTIES
    COMPILE_OPTIONS "-isystem;${JITCCL_TOOLCHAIN_DIR}/nvml" COMPILE_DEFINITIONS HAS_NVML_HEADER)
endif()
fake_hip(fake_hip nothing)
fake_hip(fake_hip_without_ipc hipIpc*)
fake_hip(fake_hip_of_rocm5 *R0600)

# Sets `found` if FILE holds a line that matches PATTERN.
function(file_matches file pattern)
  set(lines "")
  if(EXISTS "${file}")
    file(STRINGS "${file}" lines REGEX "${pattern}")
  endif()
  set(found "${lines}" PARENT_SCOPE)
endfunction()

foreach(root $ENV{ROCM_PATH} /opt/rocm "${JITCCL_TOOLCHAIN_DIR}/hip")
  file_matches("${root}/include/hip/hip_version.h" "define HIP_VERSION_MAJOR ([6-9]|[1-9][0-9])")
  if(found)
    set_source_files_properties(hip_abi_test.cpp PROPERTIES
      COMPILE_OPTIONS "-isystem;${root}/include"
      COMPILE_DEFINITIONS "HAVE_HIP_HEADERS;__HIP_PLATFORM_AMD__;__HIP_DISABLE_CPP_FUNCTIONS__")
    break()
  endif()
endforeach()

# Each test takes the last of these that has its header, as a toolkit may lack cuBLAS or NCCL.
foreach(root "${JITCCL_TOOLCHAIN_DIR}/cuda-headers" /usr/local/cuda $ENV{CUDA_PATH} $ENV{CUDA_HOME})
  file_matches("${root}/include/cuda.h" "CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING *=")
  if(found AND EXISTS "${root}/lib64/stubs/libcuda.so")
    # With the second macro, the header declares each symbol under its own name.
    set_source_files_properties(cuda_abi_test.cpp PROPERTIES
      COMPILE_OPTIONS "-isystem;${root}/include"
      COMPILE_DEFINITIONS "CUDA_STUB=\"${root}/lib64/stubs/libcuda.so\";__CUDA_API_VERSION_INTERNAL")
    if(EXISTS "${root}/include/cublasLt.h")
      set_source_files_properties(cublas_abi_test.cpp PROPERTIES
        COMPILE_OPTIONS "-isystem;${root}/include" COMPILE_DEFINITIONS HAS_CUBLAS_HEADER)
    endif()
    if(EXISTS "${root}/include/nccl.h")
      set_source_files_properties(nccl_abi_test.cpp PROPERTIES
        COMPILE_OPTIONS "-isystem;${root}/include" COMPILE_DEFINITIONS HAS_NCCL_HEADER)
    endif()
  endif()
endforeach()

foreach(suite "hip" "hip with compilers" "hip headers" "hip library" "cuda headers"
              "cublas headers" "nccl headers" "links")
  string(REPLACE " " "_" name "drivers ${suite}")
  jitccl_test(${name} test_drivers "--test-suite=${suite}")
endforeach()
