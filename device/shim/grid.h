// What a kernel module and the scheduler that runs its threads share.
#pragma once

namespace bitparity_host {

struct Index {
  unsigned x, y, z;
};

struct Exchanged {
  unsigned long long value;  // that of the lane asked for
  unsigned ballot;           // the lanes whose value is not zero
};

struct Grid {
  Index thread, block, block_size, grid_size;
  void* dynamic_shared;
  void (*barrier)();
  Exchanged (*exchange)(unsigned lanes, unsigned long long value, unsigned source_lane);
};

using ThreadBody = void (*)(Grid*, void** arguments);

}  // namespace bitparity_host
