#pragma once

// What a cluster needs of NCCL or RCCL.

#include <array>
#include <functional>
#include <jitccl/types.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "jit/shared_library.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/device/device.hpp"

namespace jitccl::multinode {

/// Some ranks that are joined over the network. Calls enqueue, and throw Error{device}.
class Network {
 public:
  struct Message {
    int peer;
    void* data;
    std::size_t bytes;
  };

  virtual ~Network() = default;

  virtual void all_reduce(void* data, std::size_t count, DType dtype, ReduceOp reduce,
                          Stream stream) = 0;
  /// In the next two, `count` and `bytes` are of one member's part.
  virtual void reduce_scatter(const void* input, void* output, std::size_t count, DType dtype,
                              ReduceOp reduce, Stream stream) = 0;
  virtual void all_gather(const void* input, void* output, std::size_t bytes, Stream stream) = 0;
  virtual void broadcast(const void* input, void* output, std::size_t bytes, int root,
                         Stream stream) = 0;
  /// Runs them as one group. Messages between two members match in their order.
  virtual void send_and_receive(std::span<const Message> sends, std::span<const Message> receives,
                                Stream stream) = 0;

  // Any thread may call these two.
  /// What has gone wrong in the background, if anything.
  virtual std::optional<std::string> async_error() = 0;
  /// Makes every call that is under way end, and later ones throw.
  virtual void abort() = 0;
};

/// The library that makes networks.
class NetworkMaker {
 public:
  using Id = std::array<char, 128>;

  virtual ~NetworkMaker() = default;
  /// The first member makes one for each network.
  virtual Id make_id() = 0;
  /// Collective among the members.
  virtual std::unique_ptr<Network> connect(const Id& id, int member, int members) = 0;
};

using OpenNetwork =
    std::function<std::unique_ptr<NetworkMaker>(const std::shared_ptr<Device>&, const Settings&)>;

jit::LibrarySearch nccl_search(jit::Vendor vendor, const Settings& settings);
/// NCCL or RCCL, as the device needs.
std::unique_ptr<NetworkMaker> open_nccl(const std::shared_ptr<Device>& device,
                                        const Settings& settings);

}  // namespace jitccl::multinode
