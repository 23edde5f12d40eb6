// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-stage-stores,async-schedule,async-insert-channels,async-split-roles,async-pipeline,async-defer-stores' | filecheck %s

// The stores follow the first matmul of the next work tile, and those of the last work tile follow the loop.
// CHECK-LABEL: @rounded
// CHECK:         warp.role "compute"
// CHECK:         tile.matmul
// CHECK:         async_copy.store
// CHECK:         tile.matmul
// CHECK-NOT:     async_copy.store
// CHECK:         tile.convert {{.*}}xbf16
// CHECK:         scf.yield
// CHECK:         async_copy.store
func.func @rounded(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xbf16>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xbf16>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %c4096 step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    %narrow = tile.convert %sum : !tile.reg<128x128xbf16>
    tile.store %narrow, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// An f32 result is not deferred, because it would hold the registers of the next accumulators.
// CHECK-LABEL: @wide
// CHECK:         warp.role "compute"
// CHECK:         tile.matmul
// CHECK-NOT:     async_copy.store
// CHECK:         tile.matmul
// CHECK:         async_copy.store
func.func @wide(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %c4096 step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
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

// With only one wave, a block has no next work tile.
// CHECK-LABEL: @one_wave
// CHECK:         warp.role "compute"
// CHECK:         tile.matmul
// CHECK-NOT:     async_copy.store
// CHECK:         tile.matmul
// CHECK:         async_copy.store
func.func @one_wave(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xbf16>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xbf16>
  tile.grid "k" (%i, %j) to (%c256, %c256) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %c4096 step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    %narrow = tile.convert %sum : !tile.reg<128x128xbf16>
    tile.store %narrow, %c[%i, %j] axes [0, 1]
  }
  func.return
}
