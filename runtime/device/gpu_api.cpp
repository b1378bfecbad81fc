#include "runtime/device/gpu_api.hpp"

#include <fmt/core.h>

#include <jitccl/error.hpp>
#include <string_view>

namespace jitccl::gpu {

Api::Api(const jit::LibrarySearch& search, Names names) : library(search) {
  const auto bind = [&](auto& call, std::string_view member, const char* cuda, const char* hip) {
    const char* symbol = names == Names::cuda ? cuda : hip;
    // Either transport is enough, and set-up finds out by trying which one a ROCm release has.
    const bool optional =
        member == "capture_mode" ||
        (names == Names::hip && (member.starts_with("ipc_") || member.starts_with("vmm_")));
    call.bind(*this, optional ? library.find(symbol) : library.require(symbol), symbol);
  };
#define JITCCL_BIND(member, cuda, hip, ...) bind(member, #member, #cuda, #hip);
  JITCCL_GPU_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND
}

void throw_failure(const Api& api, const char* symbol, int status) {
  if (api.library.find(symbol) == nullptr) {
    throw Error(ErrorCode::device, fmt::format("{} lacks {}", api.library.path().string(), symbol));
  }
  const char* text = nullptr;
  if (api.error_text.attempt(status, &text) != 0 || text == nullptr) text = "unknown error";
  throw Error(ErrorCode::device, fmt::format("{} failed: {} ({})", symbol, text, status));
}

void forget_failure(const Api& api) noexcept {
  if (api.take_last_error != nullptr) api.take_last_error();
}

}  // namespace jitccl::gpu
