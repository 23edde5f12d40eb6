// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-split-roles,async-pipeline,async-issue-products,async-lower-channels,async-alternate' | filecheck %s

// A role passes the turn to the other before its epilogue.
// CHECK-LABEL: @heavy
// CHECK:         warps 12
// CHECK:         warp.role "compute0" warps 4 registers 232
// CHECK:         mbarrier.wait %turn
// CHECK:         mma.wgmma
// CHECK:         mbarrier.arrive %turn
// CHECK:         tile.elementwise tanh
// CHECK:         warp.role "compute1" warps 4 registers 232
func.func @heavy(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    %bent = tile.elementwise tanh %sum : !tile.reg<128x128xf32>
    tile.store %bent, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// This accumulator needs both warpgroups, so they cannot take turns.
// CHECK-LABEL: @too_wide
// CHECK:         warp.role "compute" warps 8
// CHECK-NOT:     %turn
// CHECK:         func.return
func.func @too_wide(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c256) {
    %zeros = tile.splat %zero : !tile.reg<128x256xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x256xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x256xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x256xf32>
      scf.yield %next : !tile.reg<128x256xf32>
    }
    %bent = tile.elementwise tanh %sum : !tile.reg<128x256xf32>
    tile.store %bent, %c[%i, %j] axes [0, 1]
  }
  func.return
}
