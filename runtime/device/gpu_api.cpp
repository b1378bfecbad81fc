#include "runtime/device/gpu_api.hpp"

#include <fmt/core.h>

#include <jitccl/error.hpp>

namespace jitccl::gpu {

Api::Api(const jit::LibrarySearch& search, Names names) : library(search) {
  const auto bind = [&](auto& call, const char* cuda, const char* hip) {
    const char* symbol = names == Names::cuda ? cuda : hip;
    call.bind(*this, library.require(symbol), symbol);
  };
#define JITCCL_BIND(member, cuda, hip, ...) bind(member, #cuda, #hip);
  JITCCL_GPU_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND
}

void throw_failure(const Api& api, const char* symbol, int status) {
  const char* text = nullptr;
  if (api.error_text.attempt(status, &text) != 0 || text == nullptr) text = "unknown error";
  throw Error(ErrorCode::device, fmt::format("{} failed: {} ({})", symbol, text, status));
}

}  // namespace jitccl::gpu
