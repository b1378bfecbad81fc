if(JITCCL_INSTALL)
  jitccl_test(install "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" prefix "${PROJECT_BINARY_DIR}")
  set_tests_properties(install PROPERTIES ENVIRONMENT JITCCL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endif()

# Each builds the library again, so they run only with `ctest -C packaging`.
foreach(way subdirectory fetch pip)
  add_test(NAME install_${way} CONFIGURATIONS packaging
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" ${way})
endforeach()

# Never built here. It gives clang-tidy a compile command.
add_library(install_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(install_consumer PRIVATE jitccl)
