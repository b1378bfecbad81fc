#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "jit/enum_table.hpp"

namespace jitccl::jit {

/// A set of templates.
enum class Family { sm80, sm90, gfx942, gfx950, gfx1250 };
inline constexpr std::array kFamilies{Family::sm80, Family::sm90, Family::gfx942, Family::gfx950,
                                      Family::gfx1250};

enum class Vendor { nvidia, amd };

template <class Row>
using ByFamily = EnumTable<Family, kFamilies.size(), Row>;

/// What every processor of a family can do, or one processor. Code asks for one of these, and never
/// for a family by name.
struct Capabilities {
  enum Fp8 { ocp, fnuz };

  std::string_view name;
  Vendor vendor;
  int wave_size;
  Fp8 fp8;
  /// A usual processor has this many. It serves commands that ask no GPU.
  int multiprocessors;
  std::size_t shared_bytes;  ///< The most that a block can have.
  bool has_fp8_gemm;
  /// Programmatic dependent launch: a kernel may start early, and waits for the one before itself.
  bool has_pdl;
  /// Its GEMM loads through tensor maps, with a warpgroup beside those that multiply.
  bool has_tma;
  int max_cluster;
  std::string_view compiler_option;  ///< One more than its vendor's, if any.
  /// Whether most installations of the vendor's in-process compiler know it.
  bool is_widely_known;
};

const Capabilities& capabilities(Family family);
inline std::string_view name(Family family) { return capabilities(family).name; }
inline Vendor vendor(Family family) { return capabilities(family).vendor; }
inline int wave_size(Family family) { return capabilities(family).wave_size; }
inline bool has_fnuz(Family family) { return capabilities(family).fp8 == Capabilities::fnuz; }

/// A family, and the processor that its templates are compiled for.
struct Target {
  Family family = Family::sm90;
  std::string arch;           ///< As the compiler spells it: "sm_86", "sm_90a", "gfx942", "x86_64".
  bool is_simulated = false;  ///< Compiled for this host's CPU, to run in the simulator.

  /// The shortest text that `parse_target` reads back: "sm90", "sm86", "sm80@sm90", "sim:gfx942".
  [[nodiscard]] std::string name() const;
  /// The file under templates/arch/ that has its primitives, without ".cuh".
  [[nodiscard]] std::string primitives() const;
  /// This name is equal for targets that share their binaries, as simulated families of one wave
  /// width do.
  [[nodiscard]] std::string code_name() const;
  /// It may be able to do more than its family.
  [[nodiscard]] Capabilities capabilities() const;
  [[nodiscard]] std::size_t shared_bytes() const { return capabilities().shared_bytes; }
  bool operator==(const Target&) const = default;
};

/// The most shared memory that a block can have on any processor of the family.
std::size_t most_shared_bytes(Family family);

/// "sm80, sm90, ...", for messages.
std::string family_names();

/// No longer text names a target or a family.
inline constexpr std::size_t kMaxTargetBytes = 128;

// Each of these throws an Error that lists what is supported.
Family parse_family(std::string_view text);
/// Reads "sm90", "SM_90a", "9.0", "gfx942:sramecc+:xnack-", FAMILY@PROCESSOR ("sm80@sm90"), or
/// sim:FAMILY.
Target parse_target(std::string_view text);
/// The processor of `target` with the templates of `family`, if they can be built for it.
Target with_family(const Target& target, Family family);
Target simulated(Family family);

}  // namespace jitccl::jit
