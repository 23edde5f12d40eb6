// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-stage-stores,async-schedule,async-insert-channels,async-split-roles,async-pipeline,async-issue-products,async-lower-channels,async-prefetch' | filecheck %s

// Both operands' first boxes are asked for before any role starts.
// CHECK-LABEL: @first_steps
// CHECK:         scf.for
// CHECK:         scf.for
// CHECK:         async_copy.prefetch %a_map
// CHECK:         async_copy.prefetch %b_map
// CHECK:         warp.role "load"
// CHECK-NOT:     async_copy.prefetch
// CHECK:         func.return
func.func @first_steps(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c64) {
    %zeros = tile.splat %zero : !tile.reg<128x64xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x64xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x64xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x64xf32>
      scf.yield %next : !tile.reg<128x64xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
