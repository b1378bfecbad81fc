set(root "${PROJECT_SOURCE_DIR}/templates")
set(list "${CMAKE_CURRENT_BINARY_DIR}/templates.list")
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded_templates.cpp")
file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*")
# The list is a file so that removing a template, too, embeds them afresh.
file(GENERATE OUTPUT "${list}" CONTENT "${names}")
list(TRANSFORM names PREPEND "${root}/" OUTPUT_VARIABLE files)
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${root}" "-DLIST=${list}" "-DOUTPUT=${embedded}"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake"
  DEPENDS embed.cmake "${list}" ${files}
  COMMENT "Embedding templates/"
  VERBATIM)

add_library(jitccl_jit STATIC
  build_id.cpp clang.cpp compiler.cpp disassemble.cpp elf.cpp files.cpp generator.cpp hiprtc.cpp
  host_cxx.cpp jit.cpp nvrtc.cpp origin.cpp process.cpp resources.cpp shared_library.cpp target.cpp
  text.cpp "${embedded}")
jitccl_expose(jitccl_jit jit)
target_include_directories(jitccl_jit PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_link_libraries(jitccl_jit
  PUBLIC jitccl_cache
  PRIVATE jitccl_fmt jitccl_json Threads::Threads ${CMAKE_DL_LIBS})
