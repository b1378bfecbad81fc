#pragma once

// What the host and every kernel both read. All cache keys cover this file, so what only some
// kernels need goes into a file of its own, such as norm_abi.cuh.

namespace jitccl {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxBlocks = 512;
inline constexpr int kMaxLinkBlocks = 64;  ///< A send and a receive each have at most this many.
inline constexpr int kMaxOutboxBlocks = 128;
inline constexpr int kMaxThreads = 512;

/// The unit in which data moves.
struct alignas(16) Pack {
  u32 word[4];
};
inline constexpr u32 kPackBytes = sizeof(Pack);

/// Fills a mailbox slot that holds nothing. As f32, 2 x f16 and 2 x bf16 it is a NaN.
inline constexpr u32 kEmptyWord = 0xFFFFFFFF;
/// Words that are not floats cross a mailbox with these bits flipped.
inline constexpr u32 kMailboxScramble = 0x002A0018;
/// Mailbox rows are laid out in groups of this many, so that a wave's slots are contiguous.
inline constexpr u32 kRowGroup = 32;
/// An outbox of n rows takes this many eighths of n packs: two banks, and a note for each slot.
inline constexpr u32 kOutboxEighths = 17;
/// A block has this many pieces of a staged message under way at once.
inline constexpr u32 kPipelineSlots = 4;

/// A block scale of fp8 values covers this many of them in a row.
inline constexpr u32 kScaleBlock = 128;

/// Why a communicator stopped, in one word so that a plain store reports it. Zero means it did not.
struct Failure {
  enum Kind : u8 {
    none,
    timeout,
    mismatch,
    overlap,
    misuse,
    network,
    contents,     ///< Tensors that must be the same on every rank are not.
    lost,         ///< The culprit has died or closed its communicator.
    interrupted,  ///< The user pressed Ctrl-C.
    on_host,      ///< The reporter's host found it, and has the details.
    expert_id,    ///< A token is routed to an expert that does not exist.
    expert_row,   ///< A row of tokens that are grouped by expert lies outside their buffer.
    lost_token,   ///< A combine has a result for a token that its source does not expect.
  };
  static constexpr u8 kSomePeer = 0xFF;  ///< A wait for several ranks at once timed out.

  Kind kind;
  u8 reporter;
  u8 culprit;
  /// It comes from another node. The halves of `call` are then the ranks in the job of the culprit,
  /// and of the reporter if that was of the culprit's node.
  bool is_of_job;
  u32 call;
};

/// The flags of one block, by sender. Each holds the sender's fingerprint, until the receiver
/// clears it.
struct BlockFlags {
  u64 banked[2][3][kMaxRanks];  ///< By bank and phase.
  u64 stamps[kMaxRanks];        ///< These are never cleared; see sync/stamp.cuh.
};

/// A team is all ranks, or the two ends of a link. Each member has one of these for it, which
/// starts as zeros. Peers only ever store to it.
///
/// Calls alternate between two banks of flags, mailbox and staging memory. That is enough because
/// every call hears from every peer: once call n + 1 has ended here, all have finished call n.
struct Signals {
  /// Low half: calls so far. High half: calls that used the row statistics. Each block has a copy,
  /// so that none advances a count that another has to read.
  u64 calls[kMaxBlocks];
  /// This and the next word are used only in TeamArgs::home.
  alignas(128) u64 failure;
  u64 failure_is_old;  ///< No thread that has not heard of it is still running.
  u64 poison_tickets;
  u64 contents;  ///< A hash of tensors, on its way from sync/compare.cuh to the call check.
  alignas(128) u64 running;   ///< Calls under way; more than one is an error.
  alignas(128) u64 finished;  ///< Blocks that have ended, of launches outside graphs.
  alignas(128) u64 tickets;   ///< The tiles drawn in this call; see sync/tile_scheduler.cuh.
  /// Set-up proves each pair with these: what a rank offers, is sent, and has fetched.
  alignas(128) u64 probe[3][kMaxRanks];
  /// For each block's outbox: twice the rows that it last used, plus the bank that it uses next.
  alignas(128) u64 outboxes[kMaxOutboxBlocks];
  alignas(128) BlockFlags flags[kMaxBlocks];  ///< Only those of TeamArgs::max_blocks exist.
};

enum class Activity : u8 {
  kernel,  ///< A block's whole life.
  wait,
  move,
  compute,
  // Instants: around work that a callback has enqueued, and one by which the clocks are compared.
  callback_begins,
  callback_ends,
  clock,
};

struct TimelineMemory;

/// Host memory, through which a rank's waiting kernels and its watchdog talk. Times are in periods
/// of the device's clock; see TeamArgs::period_shift.
struct HostStatus {
  u64 failure;                   ///< Either side may set it.
  u64 clock;                     ///< It stands still while the process is suspended.
  u64 gone;                      ///< Bit r says that rank r will never store to this one again.
  u64 interrupted;               ///< Long waits are to end.
  u64 failure_words[kMaxRanks];  ///< The address of each rank's Signals::failure, or zero.
};

/// An output of a call, and the byte that fills it after a failure: a NaN, or all ones.
struct Poison {
  void* data;
  u64 bytes;
  u8 value;
};

struct TeamArgs {
  Signals* signals[kMaxRanks];
  Signals* home;  ///< This rank's in the team of all ranks, so that a failure stops every team.
  HostStatus* host;
  u64* finished;             ///< Counts this launch's blocks as they end; null in a graph.
  TimelineMemory* timeline;  ///< For traced kernels.
  u64 fingerprint;        ///< Stands for the kernel, the size and the shared buffers. Never zero.
  u32 timeout;            ///< In periods.
  u8 members[kMaxRanks];  ///< Their ranks in the communicator.
  u16 first_block;        ///< The team has `blocks` of the grid, from here on.
  u16 blocks;
  u16 max_blocks;
  u8 rank;          ///< In the team.
  u8 world;         ///< For the kernels that serve every world size.
  bool uses_pdl;    ///< The stream's next kernel may become resident while this one waits.
  u8 period_shift;  ///< A period is 2^period_shift ticks, which is 16 to 32 ms.
};

/// The same buffer on every rank, as mapped on this one.
struct Window {
  Pack* base[kMaxRanks];
  u32 bank_packs;  ///< From one bank of workspace to the next; zero for the caller's own buffers.
};

/// One launch of a collective. It covers at most kMaxLaunchBytes, so kernels index in 32 bits.
struct CollectiveArgs {
  TeamArgs team;
  const void* input;
  void* output;
  u32 bytes;  ///< The size of the buffer or, if it has a part for each rank, of one part.
  // A part is rows of `row_bytes`, `pitch` apart, and starts `step` after the part before it.
  u32 row_bytes;
  u64 pitch;
  u64 step;
  int root;
  u32 output_row_packs;  ///< If not zero, a reduce-scatter's output is such rows, `pitch` apart.
  u32 step_rows;   ///< The rows of an outbox, or of a pipeline's piece, that a block takes at once.
  Window sources;  ///< Where peers find the inputs: the inputs themselves, or workspace.
  Window sinks;    ///< Where results go: the outputs themselves, or workspace.
  Poison poison[1];  ///< The whole call's output, in its last launch.
};
inline constexpr u32 kMaxLaunchBytes = 1U << 30;

/// A send and a receive, each by a team of two in which rank 0 sends. Either may have no blocks.
struct LinkArgs {
  CollectiveArgs send;
  CollectiveArgs receive;
};

/// Ends a step that no kernel of jitccl's has made, such as a copy.
struct PoisonArgs {
  TeamArgs team;
  Poison poison[1];
};

/// Holds a stream back until Signals::finished reaches `blocks`.
struct GateArgs {
  TeamArgs team;
  u64 blocks;
  Activity activity = Activity::wait;  ///< A traced gate with nothing to wait for marks an instant.
};

/// Thread i copies one word.
struct CopyWordsArgs {
  const u64* from[2 * kMaxRanks];
  u64* to[2 * kMaxRanks];
};

}  // namespace jitccl
