find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")  # The project's warnings are not nanobind's.
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(jitccl_python NB_SUPPRESS_WARNINGS NOMINSIZE
                    core.cpp ctrl_c.cpp module.cpp operations.cpp ordinary.cpp tensor.cpp
                    moe.cpp products.cpp uneven.cpp users_code.cpp)
jitccl_expose(jitccl_python runtime/python)
target_compile_options(jitccl_python PRIVATE ${JITCCL_WARNINGS})
target_compile_definitions(jitccl_python PRIVATE JITCCL_VERSION="${PROJECT_VERSION}")
target_link_libraries(jitccl_python PRIVATE jitccl_runtime jitccl_dlpack jitccl_fmt)
target_link_options(jitccl_python PRIVATE LINKER:--exclude-libs,ALL)

# BUILD/python is the package as a wheel has it, to be put on PYTHONPATH.
set(package "${PROJECT_BINARY_DIR}/python/jitccl")
set_target_properties(jitccl_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")
if(SKBUILD)
  install(TARGETS jitccl_python LIBRARY DESTINATION jitccl)
else()
  file(MAKE_DIRECTORY "${package}")
  file(CREATE_LINK "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" "${package}/bin" SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS jitccl/*.py*)
  foreach(source IN LISTS sources)
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
  endforeach()
endif()
