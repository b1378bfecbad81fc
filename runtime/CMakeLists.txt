add_subdirectory(bootstrap)

add_library(jitccl STATIC
  bootstrap/group.cpp
  cluster/assembly.cpp
  cluster/cluster.cpp
  cluster/layout.cpp
  cluster/nccl.cpp
  cluster/operations.cpp
  cluster/sentry.cpp
  communicator.cpp
  custom/binding.cpp
  custom/code.cpp
  custom/declaration.cpp
  custom/handles.cpp
  custom/launch.cpp
  custom/spec.cpp
  device/backend.cpp
  device/cuda.cpp
  device/gpu_api.cpp
  device/gpu_backend.cpp
  device/gpu_memory.cpp
  device/gpu_streams.cpp
  device/hip.cpp
  device/hip_api.cpp
  engine.cpp
  environment.cpp
  gemm/call.cpp
  gemm/enqueue.cpp
  gemm/launch.cpp
  gemm/operations.cpp
  gemm/plan.cpp
  gemm/tilings.cpp
  kernel_table.cpp
  log.cpp
  memory/buffer_table.cpp
  memory/region.cpp
  memory/scratch.cpp
  memory/symmetric_heap.cpp
  memory/workspace.cpp
  ops/all_reduce.cpp
  ops/all_reduce_rmsnorm.cpp
  ops/arguments.cpp
  ops/barrier.cpp
  ops/broadcast.cpp
  ops/exchange.cpp
  ops/names.cpp
  ops/operation.cpp
  ops/plan.cpp
  ops/reduce_scatter.cpp
  ops/send_recv.cpp
  ops/transfer.cpp
  ops/warm_list.cpp
  overlap/schedules.cpp
  route.cpp
  sequencer.cpp
  timeline/perfetto.cpp
  timeline/summary.cpp
  timeline/timeline.cpp
  timeline/trace.cpp
  tuning/agreement.cpp
  tuning/document.cpp
  tuning/file.cpp
  tuning/merge.cpp
  tuning/profile.cpp)
add_library(jitccl::jitccl ALIAS jitccl)
add_subdirectory(sim)
jitccl_expose(jitccl templates)
target_include_directories(jitccl PUBLIC include)
target_compile_definitions(jitccl PRIVATE JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}")
target_link_libraries(jitccl PUBLIC jitccl_bootstrap PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
if(PROJECT_IS_TOP_LEVEL)
  # A process has one libstdc++. Where the ROCm that tools/setup.sh fetched needs a newer one than
  # the compiler's, the script links it into this folder, for the project's own programs.
  set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
  target_link_options(jitccl INTERFACE
    "$<BUILD_INTERFACE:$<${is_program}:LINKER:-rpath,${JITCCL_TOOLCHAIN_DIR}/cxx>>")
endif()
