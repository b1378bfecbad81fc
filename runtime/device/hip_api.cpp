#include "runtime/device/hip_api.hpp"

#include <algorithm>
#include <mutex>

#include "jit/files.hpp"

namespace jitccl::hip {
namespace {

bool is_loaded(const std::string& name) { return jit::loaded_library(name).has_value(); }

}  // namespace

jit::LibrarySearch library_search(const Settings& settings) {
  jit::LibrarySearch search{.what = "the HIP runtime of ROCm 6 or later",
                            .sonames = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"},
                            .variable = "JITCCL_HIP_RUNTIME",
                            .chosen = settings.hip_runtime,
                            .folders = settings.jit.toolchain.library_folders};
  // The caller's streams and buffers mean nothing to a second copy of the runtime.
  const auto loaded = std::ranges::find_if(search.sonames, is_loaded);
  if (loaded != search.sonames.end()) std::rotate(search.sonames.begin(), loaded, loaded + 1);
  return search;
}

Api::Api(const Settings& settings) : gpu::Api(library_search(settings), Names::hip) {
#define JITCCL_REQUIRE(member, symbol, ...) member.bind(*this, library.require(#symbol), #symbol);
  JITCCL_HIP_FUNCTIONS(JITCCL_REQUIRE)
#undef JITCCL_REQUIRE
  library.bind(take_last_error, "hipGetLastError");

  // This call also starts the runtime. If that fails, later calls say "no device", whereas hipInit
  // as the first call would say "invalid device".
  int version = 0;
  driver_version(&version);
  release = {version / 10'000'000, version / 100'000 % 100};
}

Runtime open_runtime(const Settings& settings) {
  static std::mutex mutex;
  static bool loaded_here = false;
  const std::scoped_lock lock(mutex);
  const jit::LibrarySearch search = library_search(settings);
  const bool names_file = search.chosen && jit::is_file(*search.chosen);
  const bool was_loaded = is_loaded(names_file ? search.chosen->string() : search.sonames.front());
  auto api = std::make_shared<const Api>(settings);
  loaded_here = loaded_here || !was_loaded;
  return {std::move(api), !loaded_here};
}

}  // namespace jitccl::hip
