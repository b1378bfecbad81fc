jitccl_test_program(bootstrap_tests
  SOURCES launcher_test.cpp mesh_test.cpp rendezvous_test.cpp rivals_test.cpp
  LIBRARIES jitccl_bootstrap)
add_executable(bootstrap_rank rank.cpp)
target_link_libraries(bootstrap_rank PRIVATE jitccl_bootstrap)
target_compile_definitions(bootstrap_tests PRIVATE RANK_PROGRAM="$<TARGET_FILE:bootstrap_rank>")
add_dependencies(bootstrap_tests bootstrap_rank)

jitccl_test(bootstrap bootstrap_tests "--test-suite-exclude=other user")
jitccl_test(bootstrap.other_user bootstrap_tests "--test-suite=other user")
