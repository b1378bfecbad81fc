#pragma once

#include "runtime/memory/region.hpp"

namespace jitccl {

/// Collective: throws on all ranks, naming a pair, unless each can store to every peer and load
/// from it. Drivers have been known to report peer access that does not work.
///
/// `copy_words` is the kernel of that name. If it is null, the driver copies instead, which proves
/// less: it may have the memory's own GPU do the work.
void probe(bootstrap::Group& group, Device& device, std::span<Signals* const> signals,
           const Function& copy_words, Stream stream);

}  // namespace jitccl
