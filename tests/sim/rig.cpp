#include "tests/sim/rig.hpp"

#include "runtime/device/backend.hpp"

namespace jitccl::test {
namespace {

struct Args {
  u64* words;
  u64 device;
  u64 option;
};

constexpr std::string_view kPrelude = R"(
using namespace jitccl;
struct Args { u64* words; u64 device; u64 option; };
#define KERNEL(name) JITCCL_KERNEL(1024, 1) name(JITCCL_ARGS(Args) args)
inline void nothing(const Args&) {}
#line 1
)";

}  // namespace

Rig::Rig(std::string_view source, u64 seed, jit::Family family) {
  Settings settings = read_settings();
  settings.sim_seed = seed;
  settings.jit.templates["rig.cuh"] = std::string(kPrelude).append(source);
  const auto backend = open_simulator(family, settings);
  devices_ = {backend->open({family, 0}), backend->open({family, 1})};
  words_ = devices_[0]->allocate(kWords * sizeof(u64), Transport::ipc, MemoryUse::data);
  image_ = jit::Jit(settings.jit)
               .get({.target = jit::simulated(family),
                     .op = "test",
                     .name = "rig",
                     .header = "rig.cuh",
                     .function = "nothing",
                     .args_type = "Args"})
               .image;
}

std::vector<u64> Rig::run(const std::string& kernel, u64 option, const Shape& shape) {
  last_ = devices_[0]->load(image_, std::span(&kernel, 1)).front();
  devices_[0]->fill(words_.get(), 0, 2 * kWords, nullptr);
  const Extent buffer{words_.get(), shape.words * sizeof(u64)};
  for (int device = 0; device < shape.devices; ++device) {
    const Args args{reinterpret_cast<u64*>(words_.get()), static_cast<u64>(device), option};
    devices_[device]->launch({last_.get(), shape.blocks, shape.threads,
                              std::as_bytes(std::span(&args, 1)), nullptr, std::span(&buffer, 1)});
  }
  for (const auto& device : devices_) device->synchronize(nullptr);
  std::vector<u64> words(kWords);
  devices_[0]->copy(words.data(), words_.get(), kWords * sizeof(u64), nullptr);
  return words;
}

std::set<u64> Rig::outcomes(const std::string& kernel, u64 option, const Shape& shape) {
  constexpr int kRuns = 300;
  std::set<u64> seen;
  for (int i = 0; i < kRuns; ++i) seen.insert(run(kernel, option, shape).front());
  return seen;
}

Error Rig::failure(const std::string& kernel, u64 option, const Shape& shape) {
  try {
    run(kernel, option, shape);
  } catch (const Error& error) {
    return error;
  }
  FAIL_CHECK("nothing was thrown");
  return {ErrorCode::system, "nothing was thrown"};
}

}  // namespace jitccl::test
