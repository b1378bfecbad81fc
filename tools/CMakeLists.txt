add_library(jitccl_harness STATIC
  harness/batch.cpp
  harness/elements.cpp
  harness/ranks.cpp
  harness/timing.cpp
  harness/workload.cpp)
jitccl_expose(jitccl_harness tools)
target_link_libraries(jitccl_harness PUBLIC jitccl PRIVATE fmt::fmt)

add_subdirectory(cli)

add_executable(example_all_reduce examples/all_reduce.cpp)
target_link_libraries(example_all_reduce PRIVATE jitccl::jitccl)

add_executable(benchmark_overheads benchmarks/overheads.cpp)
target_link_libraries(benchmark_overheads PRIVATE jitccl_harness fmt::fmt)
