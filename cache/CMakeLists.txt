find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(jitccl_cache STATIC
  file_io.cpp folder.cpp format.cpp key.cpp locked_file.cpp maintenance.cpp root.cpp
  size_bound.cpp store.cpp)
jitccl_expose(jitccl_cache cache)
target_include_directories(jitccl_cache SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(jitccl_cache PRIVATE fmt::fmt Threads::Threads)
