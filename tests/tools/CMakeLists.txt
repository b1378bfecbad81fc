jitccl_test_program(test_tools
  SOURCES program.cpp cli_test.cpp cli_compile_test.cpp environment_test.cpp warm_list_test.cpp
          runner_test.cpp tune_test.cpp
  LIBRARIES jitccl_runtime jitccl_json)
target_compile_definitions(test_tools PRIVATE JITCCL_PROGRAM="$<TARGET_FILE:jitccl_cli>"
  JITCCL_RING="${PROJECT_SOURCE_DIR}/tools/examples/ring.cuh")
add_dependencies(test_tools jitccl_cli)

jitccl_test(tools test_tools --test-suite-exclude=compilers)
jitccl_test(tools_compilers test_tools --test-suite=compilers)

# With threads that were not kept in step, NVIDIA's driver stalled in most runs of this command.
jitccl_test(bench_beside_cublas jitccl_cli bench --device cuda --op gemm_all_reduce --world 4
            --shape 16x8192x2048,256x8192x2048)
set_tests_properties(bench_beside_cublas PROPERTIES LABELS gpu RESOURCE_LOCK gpu
  SKIP_REGULAR_EXPRESSION "Cannot open the CUDA driver"
  ENVIRONMENT "JITCCL_TIMEOUT=20;JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
