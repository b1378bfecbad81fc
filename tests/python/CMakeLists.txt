find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(pytest "${Python_EXECUTABLE}" -m pytest -q -rs -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}")
set(common "PYTHONPATH=${PROJECT_BINARY_DIR}/python;JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")

jitccl_test(python_sim ${pytest})
set_tests_properties(python_sim PROPERTIES LABELS sim COST 1000
  ENVIRONMENT "JITCCL_DEVICE=sim:sm90;${common}")

jitccl_test(python_gpu ${pytest})
set_tests_properties(python_gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu
  SKIP_REGULAR_EXPRESSION "PyTorch sees no GPU" ENVIRONMENT "JITCCL_DEVICE=auto;${common}")
