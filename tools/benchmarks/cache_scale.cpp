// What the cache costs with 100 entries and with 100,000. It needs no GPU, but 2.1 GB in TMPDIR,
// which a slow disk takes minutes to write and remove.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <stdexcept>

#include "cache/store.hpp"
#include "jit/files.hpp"

namespace jitccl::cache {
namespace {

constexpr int kCalls = 500;
constexpr std::size_t kEntryBytes = 20'000;

Key key_of(int number) { return {digest({std::to_string(number)}), digest({"producer"})}; }

/// In microseconds.
template <class Work>
double median(int calls, Work work) {
  std::vector<double> times;
  for (int call = 0; call < calls; ++call) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const auto end = std::chrono::steady_clock::now();
    times.push_back(std::chrono::duration<double, std::micro>(end - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void time_with(int entries) {
  const jit::TempFolder folder;
  const Config config{.directory = folder.path(),
                      .max_bytes = std::uint64_t{1} << 40,
                      .warn = [](const std::string& text) { throw std::runtime_error(text); }};
  Store store(config);
  int stored = 0;
  const auto add = [&] {
    store.find_or_make(key_of(stored++), [] { return Entry{{}, std::string(kEntryBytes, 'x')}; });
  };
  while (stored < entries) add();

  // The same number of entries is in use in both caches, so that only their size differs.
  std::minstd_rand random(std::random_device{}());
  const auto in_use = [&] { return key_of(static_cast<int>(random() % 100) * (entries / 100)); };
  const double hit = median(kCalls, [&] { static_cast<void>(store.find(in_use()).value()); });
  const double any =
      median(kCalls, [&] { static_cast<void>(store.find_any(in_use().content).value()); });
  const double adding = median(100, add);
  const double scan = median(3, [&] {
    std::filesystem::remove(folder.path() / "jitccl-entries" / "tally");
    add();
  });
  fmt::print("{:>8} {:>8.0f} {:>12.0f} {:>10.0f} {:>20.1f}\n", entries, hit, any, adding,
             scan / 1000);
}

}  // namespace
}  // namespace jitccl::cache

int main() try {
  fmt::print(" entries  find us  find_any us   store us  store that scans ms\n");
  for (const int entries : {100, 100'000}) jitccl::cache::time_with(entries);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
