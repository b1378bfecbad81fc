add_library(jitccl_device_test STATIC device_test.cpp uneven_cases.cpp workers.cpp)
target_link_libraries(jitccl_device_test PUBLIC jitccl_test_support jitccl_harness)
target_compile_options(jitccl_device_test PRIVATE -O0)

jitccl_test_program(test_runtime
  SOURCES all_reduce_test.cpp buffer_test.cpp cuda_test.cpp failure_test.cpp
          collectives_test.cpp moe_test.cpp norm_test.cpp send_recv_test.cpp reductions_test.cpp
          graph_buffers_test.cpp batch_test.cpp uneven_test.cpp split_test.cpp suspend_test.cpp
          shared_gpu_test.cpp
          first_use_test.cpp ordering_test.cpp plan_test.cpp process_test.cpp
          self_tuning_test.cpp sweep_test.cpp tuning_test.cpp custom_kernel_test.cpp epilogue_test.cpp
          gemm_test.cpp gemm_failure_test.cpp gemm_hardware_test.cpp gemm_plan_test.cpp
          agreement_test.cpp poison_test.cpp fault_test.cpp nvshmem_test.cpp overlap_test.cpp timeline_test.cpp
  LIBRARIES jitccl_device_test jitccl_json)

jitccl_test(runtime test_runtime --test-suite=host)

# Runs SUITES on a device, as JITCCL_DEVICE names it. They are skipped where it is missing. The
# variable `selection` may narrow them to some cases.
function(jitccl_device_test device suites)
  string(REGEX MATCH "^[a-z]+" first "${suites}")
  string(REPLACE ":" "_" name "${first}_${device}")
  jitccl_test(${name} test_runtime --test-suite=${suites} ${selection})
  set_tests_properties(${name} PROPERTIES ${ARGN}
    ENVIRONMENT "JITCCL_DEVICE=${device};JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
endfunction()

jitccl_device_test(cuda device,hardware,cuda LABELS gpu RESOURCE_LOCK gpu)
# Their arithmetic is the same text on every family, so one simulation serves.
jitccl_device_test(sim:sm90 reductions LABELS sim)
jitccl_device_test(auto reductions LABELS gpu RESOURCE_LOCK gpu)
jitccl_device_test(sim:sm90 faults LABELS sim)
jitccl_device_test(auto faults LABELS gpu RESOURCE_LOCK gpu)
jitccl_device_test(cuda nvshmem LABELS gpu RESOURCE_LOCK gpu)
jitccl_device_test(cuda:sm80 device,hardware LABELS gpu RESOURCE_LOCK gpu)
jitccl_device_test(hip device,hardware LABELS gpu RESOURCE_LOCK gpu)
foreach(device cuda cuda:sm80 hip)
  jitccl_device_test(${device} "gemm,gemm hardware" LABELS gpu RESOURCE_LOCK gpu)
endforeach()

# The collectives of sm80 and gfx1250 simulate as the same binaries as those of sm90. So these two
# each run another quarter of a fixed shuffle of the cases, and every family has a seed of its own.
# doctest's closing count includes the cases outside the range.
set(shuffle --order-by=rand --rand-seed=1)
set(device_cases_sm80 ${shuffle} --first=1 --last=24)
set(device_cases_gfx1250 ${shuffle} --first=25 --last=48)
# The collectives of gfx950 differ from those of gfx942 only in the fp8 that the norm writes.
set(device_cases_gfx950 --source-file=*/norm_test.cpp)
set(seed 0)
foreach(family sm80 sm90 gfx942 gfx1250 gfx950)
  math(EXPR seed "${seed} + 1")
  foreach(suite device gemm)
    set(selection ${${suite}_cases_${family}})
    jitccl_device_test(sim:${family} ${suite} LABELS sim
                       ENVIRONMENT_MODIFICATION JITCCL_SIM_SEED=set:${seed})
  endforeach()
endforeach()
unset(selection)
# The longest tests start first, so that no core idles at the end.
set_tests_properties(device_sim_sm90 device_sim_gfx942 PROPERTIES COST 1000)

# jitccl_example_test(NAME [ARGS...]) runs an example on the simulator, and on a GPU if there is one.
function(jitccl_example_test name)
  jitccl_test(example_${name}_sim example_${name} ${ARGN})
  jitccl_test(example_${name}_gpu example_${name} ${ARGN})
  set(cache JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
  set_tests_properties(example_${name}_sim PROPERTIES LABELS sim
                       ENVIRONMENT "JITCCL_DEVICE=sim:sm90;${cache}")
  set_tests_properties(example_${name}_gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu
                       ENVIRONMENT "JITCCL_DEVICE=auto;${cache}")
endfunction()

jitccl_example_test(epilogue)
jitccl_example_test(mlp)
if(TARGET example_overlap)
  jitccl_test(example_overlap_gpu example_overlap)
  set_tests_properties(example_overlap_gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
endif()
jitccl_example_test(ring "${PROJECT_SOURCE_DIR}/tools/examples/ring.cuh")

jitccl_test(soak_sim benchmark_soak 48 3)
set_tests_properties(soak_sim PROPERTIES LABELS sim
  ENVIRONMENT "JITCCL_DEVICE=sim:sm90;JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
