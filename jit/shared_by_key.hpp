#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace jitccl {

/// The process's one Value for `key`, made from `arguments` if there is none. It lives for as long
/// as anybody holds it. The constructor runs under a lock, so it should leave slow work for later.
template <class Value, class Key, class... Arguments>
std::shared_ptr<Value> shared_by_key(const Key& key, const Arguments&... arguments) {
  using Entry = std::pair<Key, std::weak_ptr<Value>>;
  static std::mutex mutex;
  // It is never destroyed, since a static object of the caller's may come here at exit.
  static auto& entries = *new std::vector<Entry>;
  const std::scoped_lock lock(mutex);
  std::erase_if(entries, [](const Entry& entry) { return entry.second.expired(); });
  for (const auto& [other, held] : entries) {
    if (auto value = other == key ? held.lock() : nullptr) return value;
  }
  auto value = std::make_shared<Value>(arguments...);
  entries.emplace_back(key, value);
  return value;
}

}  // namespace jitccl
