add_executable(jitccl_cli
  main.cpp command.cpp output.cpp progress.cpp selection.cpp gemm_selection.cpp users_code.cpp
  call.cpp doctor.cpp warm.cpp show.cpp explain.cpp cache.cpp trial.cpp check.cpp bench.cpp
  tune.cpp tune_job.cpp tuned.cpp)
set_target_properties(jitccl_cli PROPERTIES OUTPUT_NAME jitccl)
target_link_libraries(jitccl_cli PRIVATE jitccl_harness fmt::fmt nlohmann_json::nlohmann_json
                                         Threads::Threads)
target_compile_definitions(jitccl_cli PRIVATE JITCCL_VERSION="${PROJECT_VERSION}")
find_package(CLI11 2.1 REQUIRED)
target_link_libraries(jitccl_cli PRIVATE CLI11::CLI11)
# The commands spend their time in the library; optimising CLI11 and JSON only slows the build.
target_compile_options(jitccl_cli PRIVATE -O0)
