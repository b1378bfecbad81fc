#include "runtime/device/sim/module.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <map>
#include <mutex>

#include "cache/key.hpp"
#include "jit/files.hpp"

namespace jitccl::sim {
namespace {

/// As any float format, these bytes are a NaN.
constexpr char kPoison = static_cast<char>(0xFF);

[[noreturn]] void throw_loader_error() {
  const char* const reason = ::dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
  throw Error(ErrorCode::device, fmt::format("the simulator cannot load a kernel: {}",
                                             reason != nullptr ? reason : "no reason given"));
}

}  // namespace

std::shared_ptr<LoadedModule> LoadedModule::load(std::string_view image) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<LoadedModule>> loaded;
  const std::scoped_lock lock(mutex);
  std::erase_if(loaded, [](const auto& entry) { return entry.second.expired(); });
  auto& known = loaded[cache::digest({image}).hex()];
  auto module = known.lock();
  if (!module) known = module = std::make_shared<LoadedModule>(image);
  return module;
}

LoadedModule::LoadedModule(std::string_view image)
    : file_(::memfd_create("jitccl-kernel", MFD_CLOEXEC)) {
  if (!file_ || ::write(file_.get(), image.data(), image.size()) != std::ssize(image)) {
    jit::throw_system_error("put a kernel in memory", errno);
  }
  void* const handle =
      ::dlopen(fmt::format("/proc/self/fd/{}", file_.get()).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw_loader_error();
  handle_ = {handle, ::dlclose};
  Module& exported = *static_cast<Module*>(symbol("jitccl_module"));
  exported.hooks = &hooks();
  shared_ = {exported.shared_begin, exported.shared_end};
}

void* LoadedModule::symbol(const std::string& name) const {
  void* const address = ::dlsym(handle_.get(), name.c_str());
  if (address == nullptr) throw_loader_error();
  return address;
}

void LoadedModule::swap_in(SharedCopy& copy) {
  if (resident_ == &copy) return;
  if (resident_ != nullptr) std::ranges::copy(shared_, resident_->begin());
  copy.resize(shared_.size(), kPoison);
  std::ranges::copy(copy, shared_.begin());
  resident_ = &copy;
}

void LoadedModule::forget(const SharedCopy& copy) {
  if (resident_ == &copy) resident_ = nullptr;
}

Entry::Entry(std::shared_ptr<LoadedModule> owner, const std::string& symbol)
    : module(std::move(owner)),
      name(symbol),
      run(reinterpret_cast<decltype(run)>(module->symbol(symbol))) {}

}  // namespace jitccl::sim
