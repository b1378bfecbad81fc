#pragma once

// From the selectors (--arch, --op, --dtype and so on) to kernels. All that it knows of an
// operation comes from the operation's own description.

#include <jitccl/gemm.hpp>
#include <vector>

#include "runtime/dispatch/plan.hpp"
#include "runtime/tuning/profile.hpp"
#include "runtime/tuning/warm_list.hpp"
#include "tools/cli/command.hpp"

namespace jitccl::cli {

/// An empty list stands for everything.
struct Selection {
  std::vector<jit::Target> targets;
  std::vector<const Operation*> ops;
  std::vector<DType> dtypes;
  std::vector<ReduceOp> reductions;
  std::vector<int> worlds;
  std::vector<int> stages;
  std::vector<Algorithm> algorithms;
  std::vector<WeightLayout> layouts;
  std::vector<Tiling> tiles;
  std::vector<int> clusters;
  std::vector<DType> output_dtypes;
  std::optional<Activation> activation;
  custom::CodeRef code;                   ///< The user's own, if any.
  std::vector<tuning::Profile> profiles;  ///< What they pick, the dispatcher can pick too.
};

/// The selectors, each taking a list or a single value.
std::vector<Option> selector_options(Option::Kind kind);
/// A value that none of the selected operations has is a usage error.
Selection read_selection(const Arguments& arguments, const Operation* default_op = nullptr);

inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;
using Extents = std::vector<std::size_t>;
/// A tensor's shape, such as 128x8192.
Extents parse_shape(std::string_view text);
std::size_t bytes_of(const Extents& shape, DType dtype);

/// The user's code, or the activation as this operation's kernels take it.
custom::CodeRef code_for(const Selection& selection, const Operation& op);

/// The selected kernels; where algorithms are not named, those that the dispatcher can pick.
std::vector<WarmItem> expand(const Selection& selection);
/// The kernels of the selection's code, which is a kernel template.
std::vector<WarmItem> expand_users_kernel(const Selection& selection);
bool admits(const Selection& selection, const WarmItem& item);

/// The placements and links of `world` ranks, with the built-in rules and with each profile's.
std::vector<Topology> topologies_of(const Selection& selection, jit::Family family, int world);

template <class T>
std::vector<T> or_else(const std::vector<T>& values, const std::vector<T>& usual) {
  return values.empty() ? usual : values;
}

/// Replaces each item by one for every value, if there are any.
template <class T, class Item>
void vary(std::vector<Item>& items, T Item::* field, const std::vector<T>& values) {
  if (values.empty()) return;
  std::vector<Item> varied;
  for (const Item& item : items) {
    for (const T& value : values) varied.emplace_back(item).*field = value;
  }
  items = std::move(varied);
}

}  // namespace jitccl::cli
