# The libraries that jitccl is built with. All are taken from the system if it has them. Otherwise
# their headers are fetched into the build folder, which needs no root.

option(JITCCL_FETCH_DEPENDENCIES "Fetch the headers of missing libraries" ON)
set(fetched "${PROJECT_BINARY_DIR}/fetched")

# Unpacks a package of Debian or Ubuntu, if it is new enough. apt gets lists of its own.
function(jitccl_fetch_package package least folder)
  find_program(JITCCL_APT apt-get)
  if(NOT JITCCL_APT)
    return()
  endif()
  set(stage "${fetched}/apt")
  set(apt "${JITCCL_APT}" -qq -c "${stage}/apt.conf" -o Acquire::Retries=1 -o Acquire::Languages=none
      -o Acquire::http::Timeout=15 -o "Dir::Cache=${stage}" -o "Dir::State::Lists=${stage}/lists"
      -o APT::Sandbox::User=root)
  if(NOT EXISTS "${stage}/updated")
    file(MAKE_DIRECTORY "${stage}/lists/partial")
    # The host's hooks would act on its own lists and caches.
    file(WRITE "${stage}/apt.conf" "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
                                   "#clear APT::Update::Post-Invoke-Success;\n")
    execute_process(COMMAND ${apt} update RESULT_VARIABLE failed)
    if(NOT failed)
      file(TOUCH "${stage}/updated")
    endif()
  endif()
  execute_process(COMMAND ${apt} download ${package} WORKING_DIRECTORY "${stage}")
  file(GLOB archive "${stage}/${package}_*.deb")
  if(archive MATCHES "/${package}_([0-9.]+)[^;/]*$")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL least)
      execute_process(COMMAND dpkg-deb -x "${archive}" "${folder}")
    endif()
  endif()
endfunction()

# Defines the target jitccl_NAME. It links FOUND, a target of the system's, or else has the headers
# of the Debian PACKAGE or of the git REPOSITORY at its TAG.
function(jitccl_dependency name)
  cmake_parse_arguments(arg "" "FOUND;HEADER;LEAST;PACKAGE;REPOSITORY;TAG" "" ${ARGN})
  add_library(jitccl_${name} INTERFACE IMPORTED GLOBAL)
  if(TARGET ${arg_FOUND})
    target_link_libraries(jitccl_${name} INTERFACE ${arg_FOUND})
    return()
  endif()
  set(folder "${fetched}/${name}")
  set(places "${folder}/usr/include" "${folder}/include" "${folder}")
  macro(look)
    find_path(headers "${arg_HEADER}" PATHS ${places} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  endmacro()
  look()
  if(NOT headers AND JITCCL_FETCH_DEPENDENCIES)
    message(STATUS "Fetching ${name}")
    jitccl_fetch_package(${arg_PACKAGE} ${arg_LEAST} "${folder}")
    look()
    if(NOT headers)
      file(REMOVE_RECURSE "${folder}")
      execute_process(COMMAND git -c advice.detachedHead=false clone --quiet --depth 1 --branch ${arg_TAG}
                              "https://github.com/${arg_REPOSITORY}" "${folder}")
      look()
    endif()
  endif()
  if(NOT headers)
    message(FATAL_ERROR "jitccl needs ${name} ${arg_LEAST} or later, which is not installed and was not "
                        "fetched. Debian calls it ${arg_PACKAGE}.")
  endif()
  target_include_directories(jitccl_${name} INTERFACE "${headers}")
endfunction()

find_package(Threads REQUIRED)

find_package(fmt 9 QUIET)
jitccl_dependency(fmt_headers FOUND fmt::fmt HEADER fmt/core.h LEAST 9 PACKAGE libfmt-dev
                  REPOSITORY fmtlib/fmt TAG 9.1.0)
# Its functions are built in, so that a wheel or an archive runs on a host with no libfmt.
add_library(jitccl_fmt STATIC tools/cmake/fmt_functions.cpp)
target_include_directories(jitccl_fmt SYSTEM PUBLIC
  $<TARGET_PROPERTY:jitccl_fmt_headers,INTERFACE_INCLUDE_DIRECTORIES>)

find_package(nlohmann_json 3.11 QUIET)
jitccl_dependency(json FOUND nlohmann_json::nlohmann_json HEADER nlohmann/json.hpp LEAST 3.11
                  PACKAGE nlohmann-json3-dev REPOSITORY nlohmann/json TAG v3.11.3)

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(XXHASH_INCLUDE_DIR)
  add_library(jitccl_system_xxhash INTERFACE IMPORTED)
  target_include_directories(jitccl_system_xxhash INTERFACE "${XXHASH_INCLUDE_DIR}")
endif()
jitccl_dependency(xxhash FOUND jitccl_system_xxhash HEADER xxhash.h LEAST 0.8 PACKAGE libxxhash-dev
                  REPOSITORY Cyan4973/xxHash TAG v0.8.2)
