add_library(jitccl_harness STATIC EXCLUDE_FROM_ALL
  harness/batch.cpp
  harness/content.cpp
  harness/cublas.cpp
  harness/elements.cpp
  harness/gemm_timing.cpp
  harness/gemm_workload.cpp
  harness/moe_workload.cpp
  harness/norm_workload.cpp
  harness/own_kernel.cpp
  harness/ranks.cpp
  harness/routing.cpp
  harness/stopwatch.cpp
  harness/sweep.cpp
  harness/timing.cpp
  harness/workload.cpp)
target_compile_options(jitccl_harness PRIVATE -ffp-contract=off)  # References round as kernels do.
jitccl_expose(jitccl_harness tools)
target_link_libraries(jitccl_harness PUBLIC jitccl_runtime PRIVATE jitccl_fmt)

add_subdirectory(cli)

if(NOT JITCCL_BUILD_EXAMPLES AND NOT JITCCL_BUILD_TESTS)
  return()
endif()

foreach(example all_reduce epilogue mlp ring)
  add_executable(example_${example} examples/${example}.cpp)
  target_link_libraries(example_${example} PRIVATE jitccl::jitccl)
endforeach()

find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cublasLt)
  add_executable(example_overlap examples/overlap.cpp)
  target_link_libraries(example_overlap PRIVATE jitccl::jitccl CUDA::cublasLt CUDA::cudart_static)
endif()

add_executable(benchmark_soak benchmarks/soak.cpp)
target_link_libraries(benchmark_soak PRIVATE jitccl_harness jitccl_fmt)

foreach(name beside_nccl cache_scale fused_norm overheads overlap self_tuning)
  add_executable(benchmark_${name} benchmarks/${name}.cpp)
  target_link_libraries(benchmark_${name} PRIVATE jitccl_harness jitccl_fmt)
endforeach()
