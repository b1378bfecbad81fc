# Each folder is a layer, which sees and links only those before it.
jitccl_layer(base BELOW jitccl_jit)
jitccl_expose(jitccl_base templates)
target_include_directories(jitccl_base PUBLIC include)
set_source_files_properties(base/environment.cpp PROPERTIES
  COMPILE_DEFINITIONS JITCCL_TOOLCHAIN_DIR="${JITCCL_TOOLCHAIN_DIR}")
jitccl_layer(bootstrap BELOW jitccl_base)
jitccl_layer(device BELOW jitccl_base)
add_subdirectory(device/sim)
jitccl_layer(memory BELOW jitccl_bootstrap jitccl_device)
jitccl_layer(dispatch BELOW jitccl_device)
jitccl_layer(tuning BELOW jitccl_bootstrap jitccl_dispatch)
jitccl_layer(timeline BELOW jitccl_dispatch jitccl_memory)
jitccl_layer(engine BELOW jitccl_timeline jitccl_tuning)
jitccl_layer(multinode BELOW jitccl_engine)
jitccl_layer(ops BELOW jitccl_multinode)
jitccl_layer(api BELOW jitccl_ops)
target_compile_definitions(jitccl_api PRIVATE JITCCL_VERSION="${PROJECT_VERSION}")
# The whole library with its inner parts, for the project's own programs.
add_library(jitccl_runtime ALIAS jitccl_api)

# Ranks compare this digest, so that different builds never form one communicator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.hpp)
list(FILTER sources EXCLUDE REGEX "/python/[^/]*$")
set(source_list "${CMAKE_CURRENT_BINARY_DIR}/sources.list")
set(source_digest "${CMAKE_CURRENT_BINARY_DIR}/source_digest.cpp")
file(GENERATE OUTPUT "${source_list}" CONTENT "${sources}")
add_custom_command(
  OUTPUT "${source_digest}"
  COMMAND "${CMAKE_COMMAND}" "-DLIST=${source_list}" "-DOUTPUT=${source_digest}"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/engine/source_digest.cmake"
  DEPENDS engine/source_digest.cmake "${source_list}" ${sources}
  COMMENT "Hashing runtime/"
  VERBATIM)

target_sources(jitccl_engine PRIVATE "${source_digest}")

# What users link: the public interface alone.
add_library(jitccl SHARED $<TARGET_OBJECTS:jitccl_api>)
add_library(jitccl::jitccl ALIAS jitccl)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map")
set_target_properties(jitccl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        LINK_DEPENDS "${exports}")
target_compile_features(jitccl INTERFACE cxx_std_20)
target_include_directories(jitccl INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/jit/include>")
target_link_libraries(jitccl PRIVATE jitccl_ops jitccl_fmt)
# These two define public functions that the library itself never calls.
set_property(TARGET jitccl PROPERTY LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,jitccl_base,jitccl_dispatch")
target_link_options(jitccl PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)

if(JITCCL_BUILD_PYTHON)
  add_subdirectory(python)
endif()
