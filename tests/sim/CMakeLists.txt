add_library(sim_cases OBJECT memory_test.cpp rig.cpp scheduler_test.cpp sites.cpp mutation_test.cpp
                             scenarios.cpp traffic_test.cpp)
target_link_libraries(sim_cases PUBLIC jitccl_device_test)
target_compile_options(sim_cases PRIVATE -O0)
# The kernels of the mutation test call back into the program.
target_link_options(sim_cases INTERFACE LINKER:--export-dynamic-symbol=jitccl_keeps_site)

jitccl_test_program(test_sim LIBRARIES sim_cases)
foreach(suite model mutation traffic)
  jitccl_test(sim_${suite} test_sim --test-suite=${suite})
endforeach()

# A host without Boost.Context, as under pip, switches fibers through ucontext. This program's own
# fiber.cpp does so too, and the linker prefers it to the library's.
add_executable(test_sim_ucontext "${PROJECT_SOURCE_DIR}/runtime/device/sim/fiber.cpp")
target_link_libraries(test_sim_ucontext PRIVATE sim_cases)
jitccl_test(sim_model_ucontext test_sim_ucontext --test-suite=model)

set_tests_properties(sim_model sim_mutation sim_traffic sim_model_ucontext PROPERTIES LABELS sim
  ENVIRONMENT JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
