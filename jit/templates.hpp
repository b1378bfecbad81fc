#pragma once

#include <functional>
#include <map>
#include <string>

namespace jitccl::jit {

/// Source text by its path under templates/, such as "sync/team.cuh".
using Templates = std::map<std::string, std::string, std::less<>>;

/// The files under templates/, as they were when the library was built.
const Templates& embedded_templates();

}  // namespace jitccl::jit
