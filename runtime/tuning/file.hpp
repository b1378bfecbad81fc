#pragma once

// The tuning file on disk. Errors name it.

#include <filesystem>
#include <functional>

#include "runtime/base/environment.hpp"
#include "runtime/tuning/profile.hpp"

namespace jitccl::tuning {

/// The file's profiles; none if it is switched off, or is the default one and missing.
Tuning load(const TuningFile& file);

/// Replaces the file's bytes by `edit` of them, in one step. A missing file is made, and counts as
/// empty. If anything throws, the file stays as it was.
void update(const std::filesystem::path& path,
            const std::function<std::string(std::string_view)>& edit);
/// Throws what would stop `update` with a merge: a broken file, or a place that cannot be written.
void check_updatable(const std::filesystem::path& path);

}  // namespace jitccl::tuning
