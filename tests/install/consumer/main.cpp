// Uses every kind of symbol that the library exports.

#include <cstdio>
#include <jitccl/jitccl.hpp>

int main() {
  jitccl::set_log_handler([](jitccl::LogLevel, std::string_view) {});
  auto comm = jitccl::Communicator::join(jitccl::Communicator::unique_group(), 0, 1);
  const jitccl::Epilogue times("[](float x, i64, float factor) { return x * factor; }");
  const jitccl::Buffer buffer = comm.allocate(jitccl::size_of(jitccl::DType::f32));
  float value = 6;
  comm.copy(buffer.data(), &value, sizeof value, nullptr);
  comm.reduce_scatter(buffer.data(), buffer.data(), {1, 1}, jitccl::DType::f32, nullptr,
                      {.epilogue = times(7)});
  comm.copy(&value, buffer.data(), sizeof value, nullptr);
  comm.synchronize(nullptr);
  try {
    static_cast<void>(jitccl::CustomKernel().with("none", 1));
  } catch (const jitccl::Error& error) {
    std::printf("got %g, and the error \"%s\"\n", value, error.what());
    return value == 42 ? 0 : 1;
  }
  return 1;
}
