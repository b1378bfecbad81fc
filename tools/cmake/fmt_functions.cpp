// fmt's compiled functions, made from its headers alone. Used header-only instead, it
// would be compiled into every file, which takes several times as long as the library itself.

// The first macro keeps the templates that these functions need from being declared extern, and the
// second puts the functions off until they can be defined without `inline`.
#define FMT_HEADER_ONLY
#define FMT_FORMAT_INL_H_  // NOLINT(readability-identifier-naming): fmt names it.
#include <fmt/format.h>

#undef FMT_FORMAT_INL_H_
#undef FMT_FUNC
#define FMT_FUNC
#include <fmt/format-inl.h>
