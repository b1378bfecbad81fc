target_link_libraries(jitccl_device PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Static, so that a program still starts on a host with another Boost, or none.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.65 CONFIG QUIET COMPONENTS context)
if(TARGET Boost::context)
  target_link_libraries(jitccl_device PRIVATE Boost::context)
  set_source_files_properties(fiber.cpp TARGET_DIRECTORY jitccl_device
                              PROPERTIES COMPILE_DEFINITIONS JITCCL_HAS_BOOST_CONTEXT)
endif()

if(JITCCL_SANITIZE MATCHES thread)
  # A suspended fiber has entered functions that it does not leave, which would overflow the
  # sanitizer's own stack.
  set_source_files_properties(block.cpp fiber.cpp primitives.cpp TARGET_DIRECTORY jitccl_device
    PROPERTIES COMPILE_OPTIONS --param=tsan-instrument-func-entry-exit=0)
endif()
