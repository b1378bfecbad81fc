#pragma once

#include <jitccl/error.hpp>
#include <memory>
#include <string>
#include <vector>

#include "jit/generator.hpp"
#include "jit/locale_guard.hpp"
#include "jit/shared_library.hpp"

namespace jitccl::jit {

/// A program of NVRTC or of hipRTC, whose interfaces differ only in their prefix. Their functions
/// return 0 for success.
class RtcProgram {
 public:
  RtcProgram(const SharedLibrary& library, std::string prefix, const Source& source)
      : library_(library),
        prefix_(std::move(prefix)),
        destroy_(function<void**>("DestroyProgram")) {
    const auto create = function<void**, const char*, const char*, int, const char**, const char**>(
        "CreateProgram");
    check(create(&handle_, source.expanded.c_str(), source.file.c_str(), 0, nullptr, nullptr));
  }
  RtcProgram(const RtcProgram&) = delete;
  RtcProgram& operator=(const RtcProgram&) = delete;
  ~RtcProgram() { destroy_(&handle_); }

  /// False if it failed; the log then says why.
  [[nodiscard]] bool compile(const std::vector<std::string>& options) const {
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const int status = function<void*, int, const char**>("CompileProgram")(
        handle_, static_cast<int>(pointers.size()), pointers.data());
    if (status != 0 && text("ProgramLog").empty()) check(status);
    return status == 0;
  }

  /// Calls Get<what>Size and Get<what>.
  [[nodiscard]] std::string bytes(const std::string& what) const {
    std::size_t size = 0;
    check(function<void*, std::size_t*>("Get" + what + "Size")(handle_, &size));
    std::string result(size, '\0');
    if (size > 0) check(function<void*, char*>("Get" + what)(handle_, result.data()));
    return result;
  }

  [[nodiscard]] std::string text(const std::string& what) const {
    std::string result = bytes(what);
    std::erase(result, '\0');
    return result;
  }

 private:
  template <class... Arguments>
  [[nodiscard]] auto function(const std::string& name) const -> int (*)(Arguments...) {
    return reinterpret_cast<int (*)(Arguments...)>(library_.require((prefix_ + name).c_str()));
  }

  void check(int status) const {
    if (status == 0) return;
    const char* (*describe)(int) = nullptr;
    library_.bind(describe, (prefix_ + "GetErrorString").c_str());
    throw Error(ErrorCode::compile_failed,
                library_.path().string() + " failed: " + describe(status) + ".");
  }

  LocaleGuard locale_;
  const SharedLibrary& library_;
  std::string prefix_;
  int (*destroy_)(void**);
  void* handle_ = nullptr;
};

}  // namespace jitccl::jit
