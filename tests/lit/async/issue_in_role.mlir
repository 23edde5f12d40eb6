// RUN: warploom-opt %s -p 'tile-configure{arch=sm_100a},tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-offload-products,async-split-roles,async-issue-in-role' | filecheck %s

// The accumulator is stored before its loop and loaded after it. A stage is released only once its MMA is
// complete.
// CHECK:         warp.role "compute"
// CHECK:         mma.store %first
// CHECK-NEXT:    mma.complete stores
// CHECK-NEXT:    scf.for %k
// CHECK:         mma.order before
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    mma.order after
// CHECK:         mma.tcgen05
// CHECK-NEXT:    mma.signal %product
// CHECK-NEXT:    mbarrier.wait %product
// CHECK:         channel.release
// CHECK:         scf.yield
// CHECK:         mma.load
func.func @from_one(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %start = arith.constant 1.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c128) {
    %first = tile.splat %start : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %first) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
