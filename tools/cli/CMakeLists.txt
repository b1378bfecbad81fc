add_executable(jitccl_cli
  main.cpp command.cpp output.cpp progress.cpp selection.cpp gemm_selection.cpp users_code.cpp
  call.cpp doctor.cpp warm.cpp show.cpp explain.cpp cache.cpp trial.cpp check.cpp bench.cpp
  tune.cpp tune_job.cpp tuned.cpp local_jit.cpp)
set_target_properties(jitccl_cli PROPERTIES OUTPUT_NAME jitccl)
if(NOT PROJECT_IS_TOP_LEVEL AND NOT JITCCL_INSTALL)
  set_target_properties(jitccl_cli PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
target_link_libraries(jitccl_cli PRIVATE jitccl_harness jitccl_fmt jitccl_json
                                         Threads::Threads)
target_compile_definitions(jitccl_cli PRIVATE JITCCL_VERSION="${PROJECT_VERSION}")
# The commands spend their time in the library; optimising them only slows the build.
target_compile_options(jitccl_cli PRIVATE -O0)
