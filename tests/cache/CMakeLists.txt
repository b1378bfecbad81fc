jitccl_test_program(cache_test
  SOURCES fixture.cpp load_test.cpp maintenance_test.cpp race_test.cpp store_test.cpp trust_test.cpp
  LIBRARIES jitccl_cache)
# fixture.cpp stands between the library and these calls, to count them and to play a faulty
# file system.
target_link_options(cache_test PRIVATE
  "LINKER:--wrap=flock,--wrap=fstatat,--wrap=openat,--wrap=pwrite,--wrap=readdir,--wrap=renameat")

jitccl_test(cache cache_test --test-suite-exclude=users,load)
jitccl_test(cache_load cache_test --test-suite=load)
jitccl_test(cache_users cache_test --test-suite=users)
