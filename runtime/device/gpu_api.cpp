#include "runtime/device/gpu_api.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <string_view>

namespace jitccl::gpu {
namespace {

/// Without these, a captured call stages its plain buffers.
constexpr std::array<std::string_view, 6> kOnlyForGraphs{
    "capture_mode",       "captured_graph",      "pointer_attribute",
    "user_object_create", "user_object_release", "graph_retain"};

}  // namespace

Api::Api(const jit::LibrarySearch& search, Names names) : library(search) {
  const auto bind = [&](auto& call, std::string_view member, const char* cuda, const char* hip) {
    const char* symbol = names == Names::cuda ? cuda : hip;
    // Either transport is enough, and set-up finds out by trying which one a ROCm release has.
    const bool optional =
        std::ranges::count(kOnlyForGraphs, member) != 0 ||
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
