add_library(jitccl_cache STATIC
  file_io.cpp folder.cpp format.cpp key.cpp locked_file.cpp maintenance.cpp root.cpp
  size_bound.cpp store.cpp)
jitccl_expose(jitccl_cache cache)
target_link_libraries(jitccl_cache PRIVATE jitccl_fmt jitccl_xxhash Threads::Threads)
