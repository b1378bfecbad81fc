add_library(jitccl_bootstrap STATIC
  deadline.cpp launcher.cpp mesh.cpp processes.cpp rendezvous.cpp rivals.cpp socket.cpp
  status_board.cpp this_process.cpp wire.cpp)
jitccl_expose(jitccl_bootstrap runtime)
target_link_libraries(jitccl_bootstrap PUBLIC jitccl_jit PRIVATE jitccl_fmt)
