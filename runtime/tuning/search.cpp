#include "runtime/tuning/search.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <utility>

namespace jitccl::tuning {
namespace {

constexpr double kHopeless = 2.0;    ///< No other thread count makes up for this factor.
constexpr double kPromising = 1.15;  ///< Worth trying with fewer blocks.
constexpr double kTie = 1.01;
constexpr std::size_t kFinalists = 2;

/// Odd numbers of waves leave one without data when a power of two fills the grid.
std::vector<int> usual_threads(jit::Family family) {
  if (wave_size(family) == 64) return {512, 384, 320, 256, 192, 128};
  return {512, 384, 288, 256, 160, 128, 96};
}

bool same_launch(const Sample& a, const Sample& b) {
  return a.choice.algorithm == b.choice.algorithm && a.choice.threads == b.choice.threads &&
         a.choice.tiling == b.choice.tiling && a.blocks == b.blocks;
}

bool beats(const Sample& challenger, const Sample& built_in, double margin = kMargin) {
  return challenger.us < built_in.us * (1 - margin);
}

}  // namespace

Search::Search(const Operation& op, Topology topology, BufferKind buffer_kind, Space space,
               Stopwatch& stopwatch, std::vector<Algorithm> broken, Product product)
    : op_(op),
      topology_(std::move(topology)),
      buffer_kind_(buffer_kind),
      product_(product),
      space_(std::move(space)),
      stopwatch_(stopwatch),
      broken_(std::move(broken)),
      times_every_shape_(!space_.algorithms.empty()) {
  topology_.tuned_rules.clear();
  std::vector<Algorithm> algorithms;
  for (const AlgorithmRow& method : op.algorithms) {
    if (std::ranges::count(broken_, method.algorithm) != 0) continue;
    if (space_.algorithms.empty() || std::ranges::count(space_.algorithms, method.algorithm) != 0) {
      algorithms.push_back(method.algorithm);
    }
  }
  space_.algorithms = std::move(algorithms);
  if (space_.threads.empty()) space_.threads = usual_threads(topology_.family);
  // The largest shape comes first, as it is never far from an algorithm's best.
  std::ranges::sort(space_.threads, std::greater());
  std::ranges::sort(space_.blocks, std::greater());
}

Verdict Search::at(std::size_t bytes) {
  const bool is_first = verdict_.bytes == 0;
  stopwatch_.load(bytes);
  verdict_ = {.bytes = bytes};
  const Choice usual = plan(op_, topology_, request()).choice();
  const bool is_broken = std::ranges::count(broken_, usual.algorithm) != 0;
  verdict_.built_in = is_broken ? untimed(usual) : time(usual, Effort::quick);
  constexpr ByKind<void (Search::*)()> kTryShapes{&Search::try_grids, &Search::try_tilings};
  (this->*kTryShapes[op_.kind()])();
  if (last_winner_) screen(*last_winner_);
  hold_final();
  last_winner_.reset();
  if (verdict_.winner) last_winner_ = verdict_.winner->choice;
  // Only winners are checked at every size, but the time of an algorithm that never works misleads.
  for (const Algorithm algorithm : space_.algorithms) {
    if (is_first) check(ranking(algorithm).front().choice);
  }
  return verdict_;
}

Sample Search::untimed(const Choice& choice) const {
  Topology forced = topology_;
  forced.tuned_rules[&op_] = {TunedRule(choice, product_)};
  return {.choice = choice,
          .blocks = plan(op_, forced, request()).blocks,
          .us = std::numeric_limits<double>::quiet_NaN()};
}

Sample Search::time(const Choice& choice, Effort effort) {
  Sample sample = untimed(choice);
  sample.effort = effort;
  running_ = choice;
  sample.us = stopwatch_.time(choice, effort);
  running_.reset();
  return verdict_.samples.emplace_back(sample);
}

bool Search::check(const Choice& choice) {
  if (std::ranges::count(verdict_.wrong, choice) != 0) return false;
  running_ = choice;
  const bool is_right = stopwatch_.gives_right_results(choice);
  running_.reset();
  if (!is_right) verdict_.wrong.push_back(choice);
  return is_right;
}

double Search::screen(const Choice& choice) {
  const Sample wanted = untimed(choice);
  for (const Sample& sample : verdict_.samples) {
    if (same_launch(sample, wanted)) return sample.us;
  }
  return time(choice, Effort::quick).us;
}

std::vector<Sample> Search::ranking(Algorithm algorithm) const {
  std::vector<Sample> samples = verdict_.samples;
  std::erase_if(samples, [&](const Sample& sample) {
    return sample.effort != Effort::quick ||
           (algorithm != Algorithm::automatic && sample.choice.algorithm != algorithm);
  });
  std::ranges::sort(samples, {}, &Sample::us);
  return samples;
}

Request Search::request() const {
  return {.bytes = verdict_.bytes, .buffer_kind = buffer_kind_, .product = product_};
}

void Search::try_grids() {
  // The most promising come first, in case the stopwatch runs out of time.
  const int blocks = space_.blocks.empty() ? topology_.max_blocks : space_.blocks.front();
  std::multimap<double, Algorithm> by_time;
  for (const Algorithm algorithm : space_.algorithms) {
    by_time.emplace(screen({algorithm, space_.threads.front(), blocks}), algorithm);
  }
  for (const auto& [us, algorithm] : by_time) {
    try_threads(algorithm);
    if (space_.blocks.empty()) try_fewer_blocks(algorithm);
  }
}

void Search::try_tilings() {
  for (const Choice& choice : candidates(op_, topology_, product_.fp8)) {
    if (std::ranges::count(space_.algorithms, choice.algorithm) != 0) screen(choice);
  }
}

void Search::try_threads(Algorithm algorithm) {
  const auto bounds = space_.blocks.empty() ? std::vector{topology_.max_blocks} : space_.blocks;
  const double first = screen({algorithm, space_.threads.front(), bounds.front()});
  if (!times_every_shape_ && first > kHopeless * ranking().front().us) return;
  for (const int blocks : bounds) {
    for (const int threads : space_.threads) screen({algorithm, threads, blocks});
  }
}

void Search::try_fewer_blocks(Algorithm algorithm) {
  const Sample best = ranking(algorithm).front();
  if (best.us > kPromising * ranking().front().us) return;
  if (std::ranges::count(space_.threads, best.choice.threads) == 0) return;
  double last = best.us;
  for (int blocks = best.blocks / 2; blocks >= 1; blocks /= 2) {
    const double us = screen({algorithm, best.choice.threads, blocks});
    if (us >= last) return;
    last = us;
  }
}

std::vector<Choice> Search::finalists() const {
  std::vector<Choice> choices;
  for (const Sample& sample : ranking()) {
    // Quick timings are rough, so half the margin will do here.
    if (!beats(sample, verdict_.built_in, kMargin / 2)) break;
    if (last_winner_ && same_launch(sample, untimed(*last_winner_))) {
      choices.push_back(*last_winner_);
    } else if (choices.size() < kFinalists) {
      choices.push_back(sample.choice);
    }
  }
  return choices;
}

void Search::hold_final() {
  std::vector<Sample> results;
  for (const Choice& choice : finalists()) results.push_back(time(choice, Effort::careful));
  if (results.empty()) return;
  // A tie goes to the winner of the size before, so that one rule covers both.
  std::ranges::sort(results, {}, [&](const Sample& sample) {
    return sample.choice == last_winner_ ? sample.us / kTie : sample.us;
  });
  const Sample built_in = verdict_.built_in = time(verdict_.built_in.choice, Effort::careful);
  for (const Sample& result : results) {
    if (!beats(result, built_in)) continue;
    // The least of several times is likely to be a lucky one, so the win must be repeated.
    const Sample again = time(result.choice, Effort::careful);
    verdict_.built_in = time(built_in.choice, Effort::careful);
    if (!beats(again, verdict_.built_in) || !check(result.choice)) continue;
    verdict_.winner = again;
    return;
  }
}

std::vector<Finding> findings_of(std::span<const Verdict> verdicts, BufferKind buffer_kind,
                                 bool open_ended, Product product) {
  std::vector<Finding> findings;
  std::size_t before = 0;
  for (const Verdict& verdict : verdicts) {
    const std::size_t above = before >= verdict.bytes / 4 ? before : verdict.bytes / 2;
    before = verdict.bytes;
    if (std::isnan(verdict.built_in.us)) continue;
    findings.push_back({buffer_kind, above + 1, verdict.bytes, std::nullopt, product});
    if (verdict.winner) findings.back().choice = verdict.winner->choice;
    if (open_ended && &verdict == &verdicts.front()) findings.back().min_bytes = 0;
    if (open_ended && &verdict == &verdicts.back()) findings.back().max_bytes = kAnySize;
  }
  return findings;
}

}  // namespace jitccl::tuning
