#include <fmt/core.h>

#include <atomic>
#include <jitccl/error.hpp>
#include <mutex>

#include "jit/shared_library.hpp"
#include "jit/text.hpp"
#include "runtime/base/deadline.hpp"
#include "runtime/base/dtypes.hpp"
#include "runtime/base/log.hpp"
#include "runtime/multinode/nccl_api.hpp"
#include "runtime/multinode/network.hpp"

namespace jitccl::nccl {
namespace {

using multinode::Network;

/// NCCL's last step waits until every graph that captured its calls has been destroyed.
constexpr std::chrono::seconds kFarewell{5};
/// A launch takes less than this, and connecting takes far longer.
constexpr std::chrono::milliseconds kBusyWait{1};

struct Api {
  Api(bool is_amd, const Settings& settings)
      : name(is_amd ? "RCCL" : "NCCL"),
        library(multinode::nccl_search(is_amd ? jit::Vendor::amd : jit::Vendor::nvidia, settings)) {
#define JITCCL_BIND(member, symbol, ...) library.bind(member, #symbol);
    JITCCL_NCCL_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND
    library.bind(error_text, "ncclGetErrorString");
    library.bind(last_error, "ncclGetLastError");
    int found = 0;
    if (version(&found) == 0 && found >= kOldestVersion) return;
    throw Error(ErrorCode::unsupported,
                fmt::format("{} is older than {} 2.14", library.path().string(), name));
  }

  [[nodiscard]] std::string describe(int status) const {
    const std::string_view detail = text::trim(last_error(nullptr));
    return fmt::format("{}: {}{}{}", name, error_text(status), detail.empty() ? "" : ": ", detail);
  }

  std::string name;
  jit::SharedLibrary library;
#define JITCCL_MEMBER(member, symbol, ...) int (*member)(__VA_ARGS__) = nullptr;
  JITCCL_NCCL_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
  const char* (*error_text)(int) = nullptr;
  const char* (*last_error)(Handle) = nullptr;
};

/// NCCL refuses this value. jitccl reduces such types itself, and never passes it.
constexpr int kNone = -1;
// By DType and ReduceOp. A node has already applied the factor of a pre-multiplied sum.
constexpr std::array kTypes{kF32,  kF16, kBf16, kI32,  kNone, kNone, kI8,  kU8,
                            kNone, kI64, kF64,  kNone, kU32,  kU64,  kNone};
static_assert(kTypes.size() == kAllDTypes.size());
constexpr std::array kReductions{kSum, kAvg, kMax, kMin, kProduct, kNone, kNone, kNone, kSum};

struct Context {
  std::shared_ptr<const Api> api;
  std::shared_ptr<Device> device;
  std::chrono::milliseconds patience;
};

class NcclNetwork final : public Network {
 public:
  explicit NcclNetwork(Context context) : context_(std::move(context)), api_(*context_.api) {}
  NcclNetwork(const NcclNetwork&) = delete;
  NcclNetwork& operator=(const NcclNetwork&) = delete;

  ~NcclNetwork() override {
    end(is_sound_ ? api_.destroy : api_.abort);
    if (ended_.valid() && ended_.wait_for(kFarewell) != std::future_status::ready) {
      log(LogLevel::info, api_.name + " is still ending, and keeps its memory until it has");
    }
  }

  void connect(const UniqueId& id, int member, int members) {
    call([&] {
      Config config;
      return api_.create(&handle_, members, id, member, &config);
    });
  }

  void all_reduce(void* data, std::size_t count, DType dtype, ReduceOp reduce,
                  Stream stream) override {
    call([&] {
      return api_.all_reduce(data, data, count, type(dtype), op(reduce), handle_, stream);
    });
  }
  void reduce_scatter(const void* input, void* output, std::size_t count, DType dtype,
                      ReduceOp reduce, Stream stream) override {
    call([&] {
      return api_.reduce_scatter(input, output, count, type(dtype), op(reduce), handle_, stream);
    });
  }
  void all_gather(const void* input, void* output, std::size_t bytes, Stream stream) override {
    call([&] { return api_.all_gather(input, output, bytes, kU8, handle_, stream); });
  }
  void broadcast(const void* input, void* output, std::size_t bytes, int root,
                 Stream stream) override {
    call([&] { return api_.broadcast(input, output, bytes, kU8, root, handle_, stream); });
  }

  void send_and_receive(std::span<const Message> sends, std::span<const Message> receives,
                        Stream stream) override {
    call([&] {
      // A leg's error comes again from the group's end.
      api_.group_start();
      for (const auto& [peer, data, bytes] : sends)
        api_.send(data, bytes, kU8, peer, handle_, stream);
      for (const auto& [peer, data, bytes] : receives)
        api_.receive(data, bytes, kU8, peer, handle_, stream);
      return api_.group_end();
    });
  }

  std::optional<std::string> async_error() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);  // A call under way looks for itself.
    if (!lock || handle_ == nullptr) return {};
    const int status = state();
    if (status == 0 || status == kInProgress) return {};
    return api_.describe(status);
  }

  void abort() override {
    is_aborted_ = true;
    end(api_.abort);
  }

 private:
  static int type(DType dtype) { return kTypes.at(static_cast<int>(dtype)); }
  static int op(ReduceOp reduce) { return kReductions.at(static_cast<int>(reduce)); }

  [[nodiscard]] int state() const {
    int status = 0;
    const int asking = api_.state(handle_, &status);
    return asking != 0 ? asking : status;
  }

  /// NCCL enqueues on a thread of its own. Nothing may follow on the stream until it has.
  template <class Start>
  void call(Start start) {
    const std::scoped_lock lock(mutex_);
    int status = kInProgress;
    is_sound_ = false;
    if (!is_aborted_) context_.device->while_current([&] { status = start(); });
    for (const Deadline deadline(context_.patience); status == kInProgress; status = state()) {
      const auto waited = deadline.timeout() - deadline.left();
      deadline.check_interrupt();
      if (is_aborted_) throw Error(ErrorCode::device, api_.name + " has been aborted");
      if (deadline.passed()) {
        throw Error(ErrorCode::timeout, fmt::format("{} did not connect within {}", api_.name,
                                                    text::format_duration(context_.patience)));
      }
      waited < kBusyWait ? std::this_thread::yield() : std::this_thread::sleep_for(kBusyWait);
    }
    if (status != 0) throw Error(ErrorCode::device, api_.describe(status));
    is_sound_ = true;
  }

  void end(int (*how)(Handle)) {
    const std::scoped_lock lock(mutex_);
    if (handle_ == nullptr) return;
    ended_ = start_abandonable(
        [how, handle = std::exchange(handle_, nullptr), device = context_.device] {
          device->while_current([&] { how(handle); });
        });
  }

  Context context_;
  const Api& api_;
  std::mutex mutex_;
  Handle handle_ = nullptr;
  bool is_sound_ = false;
  std::atomic<bool> is_aborted_ = false;
  std::future<void> ended_;
};

class Maker final : public multinode::NetworkMaker {
 public:
  explicit Maker(Context context) : context_(std::move(context)) {}

  Id make_id() override {
    UniqueId id{};
    const int status = context_.api->unique_id(&id);
    if (status != 0) throw Error(ErrorCode::device, context_.api->describe(status));
    return id.bytes;
  }

  std::unique_ptr<Network> connect(const Id& id, int member, int members) override {
    auto network = std::make_unique<NcclNetwork>(context_);
    network->connect({id}, member, members);
    return network;
  }

 private:
  Context context_;
};

}  // namespace
}  // namespace jitccl::nccl

namespace jitccl::multinode {

std::unique_ptr<NetworkMaker> open_nccl(const std::shared_ptr<Device>& device,
                                        const Settings& settings) {
  if (device->info().target.is_simulated) {
    throw Error(ErrorCode::unsupported,
                "the simulator has no NCCL, so its ranks must form one node");
  }
  const auto api = std::make_shared<const nccl::Api>(device->info().backend == "hip", settings);
  return std::make_unique<nccl::Maker>(nccl::Context{api, device, settings.timeout + kSlowStart});
}

}  // namespace jitccl::multinode

jitccl::jit::LibrarySearch jitccl::multinode::nccl_search(jit::Vendor vendor,
                                                          const Settings& settings) {
  const bool is_amd = vendor == jit::Vendor::amd;
  return {.what = is_amd ? "RCCL" : "NCCL",
          .sonames = {is_amd ? "librccl.so.1" : "libnccl.so.2"},
          .variable = "JITCCL_NCCL",
          .chosen = settings.nccl,
          .folders = settings.jit.toolchain.library_folders};
}
