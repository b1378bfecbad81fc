#pragma once

// From the options of `tune` to what it will time.

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/device/device.hpp"
#include "tools/cli/command.hpp"
#include "tools/harness/stopwatch.hpp"
#include "tools/harness/sweep.hpp"

namespace jitccl::cli {

struct TuneJob {
  Settings settings;
  /// Kept open, so that the driver sets up its context once for all numbers of ranks.
  std::shared_ptr<Device> device;
  /// If a launcher started this process as one of several ranks.
  std::optional<bootstrap::Membership> membership;
  std::vector<int> worlds;
  std::vector<harness::Series> series;
  std::vector<std::size_t> sizes;  ///< In rising order.
  bool open_ended = false;         ///< They stand for all sizes.
  DType dtype = DType::bf16;
  tuning::Space space;
  std::optional<std::filesystem::path> output;
  harness::HiddenSizes hidden{};
};

std::vector<Option> tune_options();
/// Refuses whatever would make the timings go to waste, such as an output that cannot be written.
TuneJob read_tune_job(const Arguments& arguments, const Settings& settings);

}  // namespace jitccl::cli
