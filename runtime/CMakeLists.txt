add_subdirectory(bootstrap)

# Ranks compare this digest, so that different builds never form one communicator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.hpp)
list(FILTER sources EXCLUDE REGEX "/python/[^/]*$")
set(source_list "${CMAKE_CURRENT_BINARY_DIR}/sources.list")
set(source_digest "${CMAKE_CURRENT_BINARY_DIR}/source_digest.cpp")
file(GENERATE OUTPUT "${source_list}" CONTENT "${sources}")
add_custom_command(
  OUTPUT "${source_digest}"
  COMMAND "${CMAKE_COMMAND}" "-DLIST=${source_list}" "-DOUTPUT=${source_digest}"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/source_digest.cmake"
  DEPENDS source_digest.cmake "${source_list}" ${sources}
  COMMENT "Hashing runtime/"
  VERBATIM)

# The whole library with its inner parts, for the project's own programs.
add_library(jitccl_runtime STATIC
  bootstrap/group.cpp
  cluster/assembly.cpp
  cluster/cluster.cpp
  cluster/layout.cpp
  cluster/nccl.cpp
  cluster/operations.cpp
  cluster/sentry.cpp
  closing.cpp
  communicator.cpp
  connect.cpp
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
  failure_text.cpp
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
  ops/compare.cpp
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
  topology.cpp
  tuning/agreement.cpp
  tuning/document.cpp
  tuning/file.cpp
  tuning/merge.cpp
  tuning/profile.cpp
  watchdog.cpp
  "${source_digest}")
add_subdirectory(sim)
jitccl_expose(jitccl_runtime templates)
target_include_directories(jitccl_runtime PUBLIC include)
set_source_files_properties(environment.cpp PROPERTIES
  COMPILE_DEFINITIONS JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}")
target_link_libraries(jitccl_runtime PUBLIC jitccl_bootstrap PRIVATE jitccl_fmt jitccl_json)

# What users link: the public interface alone.
add_library(jitccl SHARED c_interface.cpp)
add_library(jitccl::jitccl ALIAS jitccl)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(jitccl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        LINK_DEPENDS "${exports}")
target_compile_definitions(jitccl PRIVATE JITCCL_VERSION="${PROJECT_VERSION}")
target_compile_features(jitccl INTERFACE cxx_std_20)
target_include_directories(jitccl INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/jit/include>")
target_link_libraries(jitccl PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,jitccl_runtime>" jitccl_fmt)
target_link_options(jitccl PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)

if(JITCCL_BUILD_PYTHON)
  add_subdirectory(python)
endif()
