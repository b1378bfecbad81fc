jitccl_test_program(test_multinode
  SOURCES layout_test.cpp double_test.cpp network_double.cpp
  LIBRARIES multinode_cases)
add_library(multinode_cases STATIC cases.cpp)
target_link_libraries(multinode_cases PUBLIC jitccl_device_test)
target_compile_options(multinode_cases PRIVATE -O0)

set(cache JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
jitccl_test(multinode test_multinode)
set_tests_properties(multinode PROPERTIES LABELS sim ENVIRONMENT "JITCCL_DEVICE=sim:sm90;${cache}")

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  jitccl_test_program(test_mpi SOURCES mpi_test.cpp LIBRARIES multinode_cases MPI::MPI_CXX)
  set(run "${CMAKE_CURRENT_SOURCE_DIR}/mpirun.sh" "$<TARGET_FILE:test_mpi>")
  jitccl_test(mpi_sim ${run} 1 2 "--test-case=from_mpi*")
  jitccl_test(soak_sim_processes "${CMAKE_CURRENT_SOURCE_DIR}/mpirun.sh"
              "$<TARGET_FILE:benchmark_soak>" 1 3 48)
  set_tests_properties(mpi_sim soak_sim_processes PROPERTIES LABELS sim
                       ENVIRONMENT "JITCCL_DEVICE=sim:sm90;${cache}")
  foreach(size 1 2 4)
    jitccl_test(mpi_2x${size} ${run} 2 ${size})
    set_tests_properties(mpi_2x${size} PROPERTIES LABELS gpu RESOURCE_LOCK gpu
                         ENVIRONMENT "JITCCL_DEVICE=auto;${cache}")
  endforeach()
endif()
