#include "tools/harness/routing.hpp"

#include <algorithm>
#include <random>

#include "templates/abi.cuh"

namespace jitccl::harness {

float routing_weight(std::uint64_t seed, int rank, std::size_t index) {
  constexpr Bits kSteps = 1021;
  const Bits step = element(~seed, rank, index, DType::i32, Data::ordinary) % kSteps;
  return static_cast<float>(step + 1) / kSteps;
}

MoeShape Routing::shape(int rank) const {
  const std::size_t missing = call_.moe.is_ragged ? call_.rows * (rank % 3) / 2 : 0;
  return {call_.rows - missing, call_.rows, call_.hidden(), call_.moe.top_k};
}

std::size_t Routing::experts_of(int rank) const {
  return call_.moe.experts / world_ + (rank < call_.moe.experts % world_ ? 1 : 0);
}

std::size_t Routing::grouped_rows() const {
  const std::size_t experts = experts_of(0);
  return slots() * std::min<std::size_t>(call_.moe.top_k, experts) +
         experts * (call_.moe.alignment - 1);
}

std::vector<std::int32_t> Routing::ids(int rank, std::uint64_t seed) const {
  const MoeCall& moe = call_.moe;
  std::mt19937_64 random(seed * kMaxRanks + rank);
  std::vector<std::int32_t> all(shape(rank).tokens * moe.top_k, -1);
  for (auto token = all.begin(); token != all.end(); token += moe.top_k) {
    for (int k = 0; k < std::min(moe.top_k, moe.experts); ++k) {
      if (moe.is_ragged && random() % 3 == 0) continue;
      std::int32_t id = 0;
      do {
        const bool is_popular = moe.is_skewed && random() % 3 == 0;
        id = static_cast<std::int32_t>(random() % moe.experts / (is_popular ? 4 : 1));
      } while (std::count(token, token + k, id) != 0);
      token[k] = id;
    }
  }
  return all;
}

std::vector<float> Routing::weights(int rank, std::uint64_t seed) const {
  std::vector<float> all(shape(rank).tokens * call_.moe.top_k);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = routing_weight(seed, rank, i);
  return all;
}

Received Routing::received(int rank, std::uint64_t seed) const {
  const std::size_t top_k = call_.moe.top_k;
  const std::size_t entries = slots() * top_k;
  std::size_t first_expert = 0;
  for (int lower = 0; lower < rank; ++lower) first_expert += experts_of(lower);
  Received got{.ids = std::vector<std::int32_t>(entries, -1),
               .weights = std::vector<float>(entries),
               .rows = std::vector<std::int32_t>(entries, -1),
               .is_filled = std::vector<bool>(slots())};
  std::vector<std::vector<std::size_t>> entries_of_expert(experts_of(rank));
  for (int source = 0; source < world_; ++source) {
    const std::vector<std::int32_t> sent = ids(source, seed);
    for (std::size_t i = 0; i < sent.size(); ++i) {
      const std::size_t expert = sent[i] - first_expert;
      if (expert >= entries_of_expert.size()) continue;
      const std::size_t entry = source * call_.rows * top_k + i;
      got.ids[entry] = sent[i];
      got.weights[entry] = routing_weight(seed, source, i);
      got.is_filled[entry / top_k] = true;
      entries_of_expert[expert].push_back(entry);
    }
  }
  for (const std::vector<std::size_t>& of_expert : entries_of_expert) {
    got.expert_counts.push_back(static_cast<std::int32_t>(of_expert.size()));
    for (const std::size_t entry : of_expert) {
      got.rows[entry] = static_cast<std::int32_t>(got.slot_of_row.size());
      got.slot_of_row.push_back(static_cast<std::ptrdiff_t>(entry / top_k));
    }
    while (got.slot_of_row.size() % call_.moe.alignment != 0) got.slot_of_row.push_back(-1);
  }
  got.slot_of_row.resize(grouped_rows(), -1);
  return got;
}

}  // namespace jitccl::harness
