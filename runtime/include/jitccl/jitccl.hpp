#pragma once

#include <jitccl/communicator.hpp>
#include <jitccl/counters.hpp>
#include <jitccl/custom.hpp>
#include <jitccl/error.hpp>
#include <jitccl/gemm.hpp>
#include <jitccl/log.hpp>
#include <jitccl/overlap.hpp>
#include <jitccl/trace.hpp>
#include <jitccl/types.hpp>
