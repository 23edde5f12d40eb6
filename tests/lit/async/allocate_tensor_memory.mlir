// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p async-allocate-tensor-memory | filecheck %s

// A buffer reuses the columns of a dead buffer, but not those of a live one.
// CHECK-LABEL: @by_liveness
// CHECK:         mma.reserve %mailbox columns 128 by 0
// CHECK:         mma.alloc "first" at %base offset 0
// CHECK-NEXT:    mma.alloc "throughout" at %base offset 64
// CHECK-NEXT:    mma.alloc "second" at %base offset 0
// CHECK:         warp.sync role
// CHECK-NEXT:    mma.order after
// CHECK-NEXT:    mma.free %base columns 128
func.func @by_liveness(%blocks: index, %slot: i32, %x: f32) {
  host.launch "k" blocks %blocks warps 4 attributes {schedule = #schedule.launch<managed>} {
    %first = mma.alloc "first" : !mma.tensor<64x64xf32>
    %throughout = mma.alloc "throughout" : !mma.tensor<64x64xf32>
    %second = mma.alloc "second" : !mma.tensor<64x64xf32>
    %value = tile.splat %x : !tile.reg<64x64xf32>
    mma.store %value, %throughout[%slot]
    mma.complete stores
    mma.store %value, %first[%slot]
    mma.complete stores
    mma.store %value, %second[%slot]
    mma.complete stores
    %again = mma.load %throughout[%slot] : !tile.reg<64x64xf32>
    mma.complete loads
  }
  func.return
}

// -----

// CHECK: the kernel needs 768 columns of tensor memory, and a block has 512
func.func @too_many(%blocks: index) {
  host.launch "k" blocks %blocks warps 4 {
    %sums = mma.alloc "sums" slots 3 : !mma.tensor<128x256xf32>
  }
  func.return
}
