// Runs a CUDA grid on one CPU thread: blocks in turn, and each thread of a block on a fiber.
//
// A warp runs as far as it can before the next one starts, and every other block starts with its
// last warp, so a missing barrier shows every time, whichever warp reads.
// Fibers are made with ucontext but switched with _setjmp, which saves no signal mask.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#endif

#include "grid.h"

using namespace bitparity_host;

namespace {

constexpr unsigned kMostThreads = 1024, kWarp = 32;
// The odd size keeps the tops of the stacks out of each other's cache sets.
constexpr size_t kStackBytes = 128 * 1024 + 576;
constexpr size_t kMostSharedBytes = 256 * 1024;

enum class State { ready, at_exchange, at_barrier, done };

struct Fiber {
  jmp_buf resume;
  Index thread;
  State state;
  unsigned lanes, source_lane;
  unsigned long long offered;
  Exchanged received;
};

Fiber fibers[kMostThreads];
unsigned fibers_made;
Fiber* current;
jmp_buf scheduler;
Grid grid;
ThreadBody body;
void** body_arguments;
alignas(1024) char dynamic_shared[kMostSharedBytes];

#ifdef __SANITIZE_ADDRESS__
// The sanitiser's own _longjmp takes the frames that it leaves for dead, and removes their
// guards. A paused fiber's frames live on, so the C library's is called directly.
const auto jump = reinterpret_cast<void (*)(jmp_buf, int)>(
    dlsym(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD), "_longjmp"));

void guard_shared_from(size_t bytes) {
  ASAN_POISON_MEMORY_REGION(dynamic_shared, kMostSharedBytes);
  ASAN_UNPOISON_MEMORY_REGION(dynamic_shared, bytes);
}
#else
constexpr auto jump = _longjmp;
void guard_shared_from(size_t) {}
#endif

void pause_as(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) jump(scheduler, 1);
}

void run_until_paused(Fiber* fiber) {
  current = fiber;
  grid.thread = fiber->thread;
  if (!_setjmp(scheduler)) jump(fiber->resume, 1);
}

void fiber_main() {
  for (;;) {
    pause_as(State::done);
    body(&grid, body_arguments);
  }
}

bool make_fiber(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  if (!context.uc_stack.ss_sp) return false;
  makecontext(&context, fiber_main, 0);
  current = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

void barrier() { pause_as(State::at_barrier); }

Exchanged exchange(unsigned lanes, unsigned long long value, unsigned source_lane) {
  current->lanes = lanes;
  current->offered = value;
  current->source_lane = source_lane;
  pause_as(State::at_exchange);
  return current->received;
}

// Completes the exchange among `lanes` if each of them has arrived or has exited.
bool complete_exchange(Fiber* warp, unsigned width, unsigned lanes) {
  unsigned arrived = 0, ballot = 0;
  for (unsigned lane = 0; lane < width; ++lane) {
    if (!(lanes >> lane & 1) || warp[lane].state == State::done) continue;
    if (warp[lane].state != State::at_exchange || warp[lane].lanes != lanes) return false;
    arrived |= 1u << lane;
    ballot |= unsigned(warp[lane].offered != 0) << lane;
  }
  for (unsigned lane = 0; lane < width; ++lane) {
    if (!(arrived >> lane & 1)) continue;
    // On a GPU, reading a lane that takes no part gives an undefined value.
    const unsigned source = warp[lane].source_lane;
    warp[lane].received = {arrived >> source & 1 ? warp[source].offered : ~0ull, ballot};
    warp[lane].state = State::ready;
  }
  return arrived != 0;
}

void run_warp(Fiber* warp, unsigned width) {
  for (bool woke = true; woke;) {
    woke = false;
    for (unsigned lane = 0; lane < width; ++lane) {
      if (warp[lane].state == State::ready) run_until_paused(warp + lane);
    }
    for (unsigned lane = 0; lane < width; ++lane) {
      if (warp[lane].state == State::at_exchange) {
        woke |= complete_exchange(warp, width, warp[lane].lanes);
      }
    }
  }
}

// False if some threads wait for others that can never arrive.
bool run_block(unsigned threads, bool backwards) {
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  for (unsigned i = 0; i < threads; ++i) fibers[i].state = State::ready;
  for (bool waiting = true; waiting;) {
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = (backwards ? warps - 1 - turn : turn) * kWarp;
      run_warp(fibers + first, threads - first < kWarp ? threads - first : kWarp);
    }
    waiting = false;
    for (unsigned i = 0; i < threads; ++i) {
      if (fibers[i].state == State::at_exchange) return false;
      if (fibers[i].state == State::at_barrier) fibers[i].state = State::ready, waiting = true;
    }
  }
  return true;
}

}  // namespace

// `sizes` is the grid's x, y and z, then the block's. Returns null, or what went wrong.
extern "C" __attribute__((used)) const char* run_grid(ThreadBody thread_body, void** arguments,
                                                      const unsigned* sizes, size_t shared_bytes) {
  const Index blocks{sizes[0], sizes[1], sizes[2]}, size{sizes[3], sizes[4], sizes[5]};
  const unsigned long long threads = 1ull * size.x * size.y * size.z;
  const bool grid_fits = blocks.x - 1 < 0x7FFFFFFFu && blocks.y - 1 < 65535 && blocks.z - 1 < 65535;
  if (!grid_fits || threads - 1 >= kMostThreads || shared_bytes > kMostSharedBytes) {
    return "invalid launch configuration";
  }
  for (; fibers_made < threads; ++fibers_made) {
    if (!make_fiber(fibers + fibers_made)) return "out of memory";
  }
  for (unsigned i = 0; i < threads; ++i) {
    fibers[i].thread = {i % size.x, i / size.x % size.y, i / size.x / size.y};
  }
  grid = {{}, {}, size, blocks, dynamic_shared, barrier, exchange};
  guard_shared_from(shared_bytes);
  body = thread_body;
  body_arguments = arguments;
  for (unsigned z = 0; z < blocks.z; ++z) {
    for (unsigned y = 0; y < blocks.y; ++y) {
      for (unsigned x = 0; x < blocks.x; ++x) {
        grid.block = {x, y, z};
        memset(dynamic_shared, 0xA5, shared_bytes);
        if (run_block(threads, (x ^ y ^ z) & 1)) continue;
        // The stuck fibers cannot be unwound, so the next launch starts with new ones.
        fibers_made = 0;
        return "deadlock: a warp shuffle or vote waits for a lane that never reaches it";
      }
    }
  }
  return nullptr;
}
