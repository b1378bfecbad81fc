# Checks of the machine code that the real compilers make of the templates.
jitccl_test_program(templates_test
  SOURCES assembly_test.cpp gemm_test.cpp listing.cpp rules.cpp
  LIBRARIES jitccl_runtime)
target_compile_definitions(templates_test PRIVATE JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}")
jitccl_test(templates templates_test --test-suite-exclude=gemm)
jitccl_test(templates_gemm templates_test --test-suite=gemm)
# The longest test starts first, so that no core idles at the end.
set_tests_properties(templates PROPERTIES COST 1000)
