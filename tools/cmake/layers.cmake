# Lets TARGET, and whatever links it, write #include "FOLDER/file.hpp" for one top-level folder.
# The source root is never on an include path, so an include against the layering does not compile.
function(jitccl_expose target folder)
  set(view "${PROJECT_BINARY_DIR}/layers/${folder}")
  file(MAKE_DIRECTORY "${view}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${view}/${folder}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${view}>")
endfunction()
