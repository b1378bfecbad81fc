#pragma once

#include <map>

#include "runtime/tuning/search.hpp"
#include "tools/harness/batch.hpp"

namespace jitccl::harness {

/// Every operation has a call of this size, on any number of ranks.
inline constexpr std::size_t kLeastTunedBytes = 256;

/// Whether the dispatcher ever sees such buffers in a call of the operation.
bool can_have(Op op, BufferKind buffer_kind);

/// The hidden size of the tokens in a call of some bytes, where the user has named it.
using HiddenSizes = std::map<std::size_t, std::size_t>;

/// Runs calls on a rank's device, and has the dispatcher make each choice that it is given. All its
/// steps are collective.
class DeviceStopwatch final : public tuning::Stopwatch {
 public:
  DeviceStopwatch(Rank& rank, const Operation& op, DType dtype, BufferKind buffer_kind,
                  Product product = {}, HiddenSizes hidden = {});
  DeviceStopwatch(const DeviceStopwatch&) = delete;
  DeviceStopwatch& operator=(const DeviceStopwatch&) = delete;
  ~DeviceStopwatch() override;

  void load(std::size_t bytes) override;
  double time(const Choice& choice, tuning::Effort effort) override;
  bool gives_right_results(const Choice& choice) override;

 private:
  void impose(const Choice& choice);

  Rank& rank_;
  const Operation& op_;
  Product product_;
  HiddenSizes hidden_;
  Call call_;
  std::unique_ptr<Batch> batch_;
};

}  // namespace jitccl::harness
