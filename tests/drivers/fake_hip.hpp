#pragma once

// What a test sets and sees of the stand-in for the HIP runtime. The stand-in keeps device memory
// in memory files, so that handles and descriptors really cross processes. It runs no kernels.

#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace jitccl::test::fake {

inline constexpr int kErrorInjected = 999;

struct Gpu {
  std::string arch = "gfx942:sramecc+:xnack-";
  int multiprocessors = 304;
  int clock_kilohertz = 100'000;
  std::string uuid = "XX";  ///< As on every device that has no serial number.
};

struct KernelLaunch {
  int device;
  std::string kernel;
  unsigned blocks;
  unsigned threads;
  void* stream;
  std::string args;  ///< As many bytes as the code object says that its argument has.
};

/// Makes calls of one function fail.
struct Fault {
  std::string function;
  std::thread::id thread;  ///< By default, every thread.
  int only_call = -1;      ///< Counted from 0; by default, every call.
  int calls = 0;
  bool fired = false;
};

/// Touch it only while no other thread is calling the runtime.
struct State {
  std::vector<Gpu> gpus{8};
  int version = 70'200'000;  ///< HIP_VERSION. The quirks of each release follow from it.
  bool peers_reachable = true;
  std::set<std::pair<int, int>> pcie_pairs;  ///< All others are joined by xGMI.
  /// ROCm counts the address just past a mapping as VMM memory. This puts all plain memory there.
  bool plain_follows_vmm = false;
  Fault fault;

  std::set<std::string> called;
  std::vector<KernelLaunch> launches;       ///< Those that a device would have run.
  std::map<const void*, std::string> live;  ///< Every resource not yet given back, with its kind.
  std::set<std::pair<int, int>> peer_access;
  /// Calls that the real runtime would crash on, or silently get wrong.
  std::vector<std::string> misuses;
};

}  // namespace jitccl::test::fake
