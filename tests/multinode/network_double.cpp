#include "tests/multinode/network_double.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <jitccl/error.hpp>
#include <map>
#include <mutex>

#include "runtime/bootstrap/launcher.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl::test {
namespace {

using multinode::NetworkMaker;
using Bytes = std::vector<std::byte>;

std::mutex mutex;
std::condition_variable changed;
/// By network, sender and receiver.
std::map<std::tuple<NetworkMaker::Id, int, int>, std::deque<Bytes>> mail;

class Double final : public multinode::Network {
 public:
  Double(std::shared_ptr<Device> device, const NetworkMaker::Id& id, int member, int members)
      : device_(std::move(device)), id_(id), member_(member), members_(members) {}

  void all_reduce(void* data, std::size_t count, DType dtype, ReduceOp reduce,
                  Stream stream) override {
    combine(data, 0, data, count, dtype, reduce, stream);
  }
  void reduce_scatter(const void* input, void* output, std::size_t count, DType dtype,
                      ReduceOp reduce, Stream stream) override {
    combine(input, count * size_of(dtype), output, count, dtype, reduce, stream);
  }
  void all_gather(const void* input, void* output, std::size_t bytes, Stream stream) override {
    for (int peer = 0; peer < members_; ++peer) send(peer, input, bytes, stream);
    for (int peer = 0; peer < members_; ++peer) {
      write(static_cast<std::byte*>(output) + peer * bytes, receive(peer, bytes), stream);
    }
  }
  void broadcast(const void* input, void* output, std::size_t bytes, int root,
                 Stream stream) override {
    for (int peer = 0; peer < members_ && member_ == root; ++peer) send(peer, input, bytes, stream);
    write(output, receive(root, bytes), stream);
  }
  void send_and_receive(std::span<const Message> sends, std::span<const Message> receives,
                        Stream stream) override {
    device_->synchronize(stream);
    for (const auto& [peer, data, bytes] : sends) send(peer, data, bytes, stream);
    for (const auto& [peer, data, bytes] : receives) write(data, receive(peer, bytes), stream);
  }

  std::optional<std::string> async_error() override { return {}; }
  void abort() override {
    const std::scoped_lock lock(mutex);
    is_aborted_ = true;
    changed.notify_all();
  }

 private:
  void send(int peer, const void* data, std::size_t bytes, Stream stream) {
    device_->synchronize(stream);
    const auto* const first = static_cast<const std::byte*>(data);
    const std::scoped_lock lock(mutex);
    mail[{id_, member_, peer}].emplace_back(first, first + bytes);
    changed.notify_all();
  }

  /// As with NCCL, a message of another size is no error but a wait without end.
  Bytes receive(int peer, std::size_t bytes) {
    std::unique_lock lock(mutex);
    auto& box = mail[{id_, peer, member_}];
    changed.wait(lock,
                 [&] { return is_aborted_ || (!box.empty() && box.front().size() == bytes); });
    if (is_aborted_) return Bytes(bytes, std::byte{0xEE});
    Bytes message = std::move(box.front());
    box.pop_front();
    return message;
  }

  void write(void* to, const Bytes& bytes, Stream stream) {
    if (!bytes.empty()) device_->copy(to, bytes.data(), bytes.size(), stream);
  }

  void combine(const void* input, std::size_t step, void* output, std::size_t count, DType dtype,
               ReduceOp reduce, Stream stream) {
    const std::size_t size = size_of(dtype);
    for (int peer = 0; peer < members_; ++peer) {
      send(peer, static_cast<const std::byte*>(input) + peer * step, count * size, stream);
    }
    std::vector<Bytes> terms(members_);
    for (int peer = 0; peer < members_; ++peer) terms[peer] = receive(peer, count * size);
    std::vector<harness::Bits> column(members_);
    for (std::size_t at = 0; at < count * size; at += size) {
      for (int peer = 0; peer < members_; ++peer)
        std::memcpy(&column[peer], &terms[peer][at], size);
      const harness::Bits result =
          harness::reduce(column, dtype, reduce == ReduceOp::premul_sum ? ReduceOp::sum : reduce);
      std::memcpy(&terms[0][at], &result, size);
    }
    write(output, terms[0], stream);
  }

  std::shared_ptr<Device> device_;
  NetworkMaker::Id id_;
  int member_;
  int members_;
  bool is_aborted_ = false;
};

class Maker final : public NetworkMaker {
 public:
  explicit Maker(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  Id make_id() override {
    Id id{};
    bootstrap::unique_group().copy(id.data(), id.size());
    return id;
  }
  std::unique_ptr<multinode::Network> connect(const Id& id, int member, int members) override {
    return std::make_unique<Double>(device_, id, member, members);
  }

 private:
  std::shared_ptr<Device> device_;
};

}  // namespace

std::unique_ptr<NetworkMaker> open_network_double(const std::shared_ptr<Device>& device,
                                                  const Settings& /*settings*/) {
  return std::make_unique<Maker>(device);
}

}  // namespace jitccl::test
