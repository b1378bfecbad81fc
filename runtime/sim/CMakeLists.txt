# Static, so that a program still starts on a host with another Boost, or none.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.65 CONFIG REQUIRED COMPONENTS context)

target_sources(jitccl PRIVATE
  address_space.cpp backend.cpp block.cpp fiber.cpp machine.cpp module.cpp primitives.cpp
  scheduler.cpp weak_memory.cpp)
target_link_libraries(jitccl PRIVATE Boost::context Threads::Threads ${CMAKE_DL_LIBS})
