#pragma once

// What the ranks of a node tell each other at set-up, and what they conclude from it.

#include "cache/key.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
#include "runtime/dispatch/plan.hpp"

namespace jitccl {

/// The built-in rules give a collective at most this many blocks on an NVIDIA GPU of its own.
inline constexpr int kLargestUsualGrid = 64;

/// Counts a communicator among those of this process that use a GPU, for as long as it lives.
class Tenancy {
 public:
  Tenancy(const bootstrap::Group& group, const DeviceInfo& device);
  Tenancy(const Tenancy&) = delete;
  Tenancy& operator=(const Tenancy&) = delete;
  ~Tenancy();

  /// Whether another communicator was there first.
  [[nodiscard]] bool is_later() const { return is_later_; }

 private:
  bool is_later_ = false;
};

/// Collective. Throws if the ranks differ in what must be the same.
Topology agree_on_topology(bootstrap::Group& group, const DeviceInfo& device,
                           const Settings& settings, const Tenancy& tenancy);

/// Stands for the library's source. Other builds may lay out memory or cut up calls otherwise.
cache::Digest build_of(const Settings& settings);
void check_same_build(const cache::Digest& own, const cache::Digest& other, int rank, int peer);

}  // namespace jitccl
