jitccl_test_program(bootstrap_tests
  SOURCES launcher_test.cpp mesh_test.cpp rendezvous_test.cpp
  LIBRARIES jitccl_bootstrap)
jitccl_test(bootstrap bootstrap_tests "--test-suite-exclude=other user")
jitccl_test(bootstrap.other_user bootstrap_tests "--test-suite=other user")
