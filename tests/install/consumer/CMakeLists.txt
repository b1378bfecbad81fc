# A user's project. WAY says how it gets jitccl, and FROM where.
cmake_minimum_required(VERSION 3.25)
project(consumer C CXX)

if(WAY STREQUAL subdirectory)
  add_subdirectory("${FROM}" jitccl)
elseif(WAY STREQUAL fetch)
  include(FetchContent)
  FetchContent_Declare(jitccl GIT_REPOSITORY "${FROM}" GIT_TAG HEAD)
  FetchContent_MakeAvailable(jitccl)
else()
  find_package(jitccl 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

add_executable(in_cpp main.cpp)
add_executable(in_c main.c)
target_link_libraries(in_cpp PRIVATE jitccl::jitccl)
target_link_libraries(in_c PRIVATE jitccl::jitccl Threads::Threads)
