# What `cmake --install` and CPack lay out. Every path in it is relative, so a prefix can be moved.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS jitccl EXPORT jitccl INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS jitccl_cli)
install(DIRECTORY runtime/include/ jit/include/ TYPE INCLUDE)
install(DIRECTORY docs/ DESTINATION "${CMAKE_INSTALL_DATAROOTDIR}/doc/jitccl")

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/jitccl")
install(EXPORT jitccl NAMESPACE jitccl:: FILE jitccl-config.cmake DESTINATION "${package}")
write_basic_package_version_file(jitccl-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/jitccl-config-version.cmake" DESTINATION "${package}")

file(RELATIVE_PATH headers_from_pc "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(tools/cmake/jitccl.pc.in jitccl.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/jitccl.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_SOURCE_GENERATOR "")
  set(CPACK_PACKAGE_FILE_NAME "jitccl-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
