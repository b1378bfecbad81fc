#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/device/device.hpp"
#include "runtime/device/survey.hpp"

namespace jitccl {

struct DeviceRequest {
  std::optional<jit::Family> family;  ///< Templates other than the device's own.
  /// Without one: the calling thread's current device, or else the one that `local_rank` falls on.
  std::optional<int> index;
  int local_rank = 0;
  /// The current device, where a framework knows it and the driver may not.
  std::optional<int> current{};
  /// Then a GPU runtime that is loaded says nothing: `import torch` loads it and chooses no device.
  bool is_from_python = false;
};

/// A kind of device. Whatever its methods throw says what is missing and how to get it.
class Backend {
 public:
  virtual ~Backend() = default;
  [[nodiscard]] virtual int device_count() const = 0;
  virtual void describe(BackendSummary& summary) const = 0;
  virtual std::shared_ptr<Device> open(const DeviceRequest& request) = 0;
  /// Splits a device into equal parts that do not compete for multiprocessors, if it can be split.
  virtual std::vector<std::shared_ptr<Device>> open_partitions(const DeviceRequest& /*request*/,
                                                               int /*parts*/) {
    return {};
  }
};

struct BackendChoice {
  std::shared_ptr<Backend> backend;
  std::optional<jit::Family> family;
};

/// Opens the back end that `text` names: "auto", "cuda" or "hip", and after a colon a family.
/// The simulator is "sim:FAMILY", and is never picked unasked.
BackendChoice choose_backend(std::string_view text, const Settings& settings);

std::shared_ptr<Backend> open_cuda(const Settings& settings);
std::shared_ptr<Backend> open_hip(const Settings& settings);
std::shared_ptr<Backend> open_simulator(jit::Family family, const Settings& settings);
/// A stream of the simulator that only this thread uses.
Stream simulated_thread_stream();

}  // namespace jitccl
