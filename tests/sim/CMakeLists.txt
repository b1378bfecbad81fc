jitccl_test_program(test_sim
  SOURCES memory_test.cpp rig.cpp scheduler_test.cpp sites.cpp teeth_test.cpp
  LIBRARIES jitccl_harness)
# The kernels of the teeth test call back into the program.
target_link_options(test_sim PRIVATE LINKER:--export-dynamic-symbol=jitccl_keeps_site)

foreach(suite model teeth)
  jitccl_test(sim_${suite} test_sim --test-suite=${suite})
  set_tests_properties(sim_${suite} PROPERTIES LABELS sim
    ENVIRONMENT JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endforeach()
