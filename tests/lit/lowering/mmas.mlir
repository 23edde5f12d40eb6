// RUN: warploom-opt %s -p async-to-ptx -t ptx | filecheck %s

#sum = #tile.layout<reg = [2:d1*1, 2:d0*8], lane = [4:d1*2, 8:d0*1], warp = [4:d0*16]>

// One wgmma for each 32 bytes of K, all on one set of registers. Only the first ignores what they held.
// CHECK:      wgmma.fence
// CHECK:      m64n8k16.f32.bf16.bf16 [[SUM:\{.*\}]], %[[A:rd[0-9]+]], %[[B:rd[0-9]+]], 0, 1, 1, 0, 0;
// CHECK-NEXT: add.s64 %{{.*}}, %[[A]], 2;
// CHECK-NEXT: add.s64 %{{.*}}, %[[B]], 2;
// CHECK-NEXT: m64n8k16.f32.bf16.bf16 [[SUM]], {{.*}}, 1, 1, 1, 0, 0;

// In the loop the left operand stays and the right one moves, so both descriptors depend on the slot.
// CHECK:      .pragma "nounroll";
// CHECK:      shr.u32 %{{.*}}, 18;
// CHECK:      m64n8k16.f32.bf16.bf16 [[SUM]],
// CHECK:      m64n8k16.f32.bf16.bf16 [[SUM]],
// CHECK:      wgmma.wait_group.sync.aligned 1;
// CHECK-NOT:  mov
// CHECK:      wgmma.wait_group.sync.aligned 0;
func.func @plan(%n: index, %count: i32) {
  %one = arith.constant 1 : i32
  host.launch "products" blocks %n warps 4 {
    %a = tile.alloc "a" offset 0 : !tile.shared<64x32xbf16, panels 64 along 1>
    %ring = tile.alloc "b" slots 4 offset 4096 : !tile.shared<32x8xbf16, panels 64 along 0>
    %left = mma.descriptor %a : !mma.descriptor<64x32xbf16>
    %right = mma.descriptor %ring : !mma.descriptor<32x8xbf16>
    mma.fence
    %first = mma.wgmma %left, %right : !tile.reg<64x8xf32, #sum>
    mma.commit
    %last = scf.for %slot = %one to %count step %one iter_args(%sum = %first) -> (!tile.reg<64x8xf32, #sum>) : i32 {
      %b = tile.slot %ring[%slot] : !tile.shared<32x8xbf16, panels 64 along 0>
      %next_right = mma.descriptor %b : !mma.descriptor<32x8xbf16>
      mma.fence
      %next = mma.wgmma %left, %next_right plus %sum : !tile.reg<64x8xf32, #sum>
      mma.commit
      mma.wait pending 1
      scf.yield %next : !tile.reg<64x8xf32, #sum>
    }
    mma.wait pending 0
  }
  func.return
}
