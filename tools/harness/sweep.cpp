#include "tools/harness/sweep.hpp"

namespace jitccl::harness {
namespace {

struct Position {
  Series* series = nullptr;
  std::optional<Choice> choice;
};

void search_the_rest(const Sweep& sweep, Rank& rank, std::vector<Series>& all, Position& position) {
  const bool leads = rank.index() == sweep.lead;
  const std::vector<Series> before = all;
  rank.barrier();  // The lead writes only once every rank has its copy.
  for (std::size_t index = 0; index < before.size(); ++index) {
    const Series& series = before[index];
    if (series.given_up) continue;
    if (leads) position.series = &all[index];
    const auto stopwatch = sweep.make_stopwatch(rank, series);
    tuning::Search search(*series.op, rank.engine.topology, series.buffer_kind, sweep.space,
                          *stopwatch, series.broken, series.product);
    try {
      for (const std::size_t bytes : sweep.sizes_of(series).subspan(series.verdicts.size())) {
        tuning::Verdict verdict = search.at(bytes);
        if (!leads) continue;
        all[index].verdicts.push_back(std::move(verdict));
        sweep.on_verdict(rank, all[index]);
      }
    } catch (const Error&) {
      if (leads) position.choice = search.running();
      throw;
    }
  }
}

}  // namespace

void run_sweep(const Sweep& sweep, std::vector<Series>& all) {
  while (true) {
    Position position;
    try {
      sweep.start([&](Rank& rank) { search_the_rest(sweep, rank, all, position); });
      return;
    } catch (const std::exception& error) {
      Series* const series = position.series;
      const auto left = series != nullptr ? sweep.sizes_of(*series).subspan(series->verdicts.size())
                                          : std::span<const std::size_t>();
      sweep.on_setback({series, left.empty() ? 0 : left.front(), position.choice, error.what()});
      if (series == nullptr || !sweep.can_restart) return;
      if (position.choice) series->broken.push_back(position.choice->algorithm);
      series->given_up = !position.choice;
    }
  }
}

}  // namespace jitccl::harness
