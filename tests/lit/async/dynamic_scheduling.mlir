// RUN: warploom-opt %s --split-input-file -p 'tile-configure{arch=sm_100a},tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-offload-products,async-split-roles,async-lower-channels,async-claim-points' | filecheck %s

// Each role takes its next work tile from the response. Both blocks read it, but only the first issues MMAs,
// so there are 2 + 1 + 16 arrivals.
// CHECK-LABEL: @claimed
// CHECK:         mbarrier.init %read arrivals 19
// CHECK:         warp.role "load"
// CHECK:         scf.while
// CHECK:         async_copy.claim into
// CHECK:         async_copy.load {{.*}} pair
// CHECK:         async_copy.claimed
// CHECK:         warp.role "multiply"
// CHECK-NOT:     async_copy.claim into
// CHECK:         mma.signal {{.*}} both pair
// CHECK:         async_copy.claimed
// CHECK:         warp.role "compute"
// CHECK:         async_copy.claimed
func.func @claimed(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %start = arith.constant 0.0 : f32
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

// -----

// With a limit on the number of blocks, the order stays fixed.
// CHECK-LABEL: @capped
// CHECK-NOT:     async_copy.claim
// CHECK:         func.return
func.func @capped(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %start = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c128) blocks 2 {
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
