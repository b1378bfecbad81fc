# Lets TARGET, and whatever links it, write #include "FOLDER/file.hpp". FOLDER is a path from the
# source root, which is never on an include path. So an include against the layering does not compile.
function(jitccl_expose target folder)
  string(REPLACE "/" "_" name "${folder}")
  set(view "${PROJECT_BINARY_DIR}/layers/${name}")
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY "${view}/${parent}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${view}/${folder}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${view}>")
endfunction()

# jitccl_layer(FOLDER BELOW TARGET...) makes the library jitccl_FOLDER of all sources in that folder
# of runtime/.
function(jitccl_layer folder)
  cmake_parse_arguments(arg "" "" BELOW ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(jitccl_${folder} STATIC ${sources})
  jitccl_expose(jitccl_${folder} runtime/${folder})
  target_link_libraries(jitccl_${folder} PUBLIC ${arg_BELOW} PRIVATE jitccl_fmt jitccl_json)
endfunction()
