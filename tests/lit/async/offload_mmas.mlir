// RUN: warploom-opt %s --split-input-file -p 'tile-configure{arch=sm_100a},tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-offload-products' | filecheck %s

// The accumulator becomes a channel of two stages. The first iteration overwrites it, and a loop with no
// iterations gives zeros.
// CHECK-LABEL: @from_zero
// CHECK:         [[SUM:%\w+]] = mma.alloc "sum" slots 2 : !mma.tensor<128x128xf32>
// CHECK:         [[RING:%\w+]] = channel.create "sums" depth 2 over ([[SUM]])
// CHECK:         channel.acquire [[RING]] as producer
// CHECK:         [[LATER:%\w+]] = arith.cmpi ne, %k, %c0
// CHECK-NEXT:    mma.tcgen05 {{.*}} into [[SUM]][{{.*}}] plus [[LATER]]
// CHECK:         channel.acquire [[RING]] as consumer
// CHECK:         scf.if
// CHECK-NEXT:    mma.load [[SUM]]
func.func @from_zero(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %rows: index, %depth: index) {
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

// CHECK-LABEL: @from_one
// CHECK:         no role of their own: an accumulator does not start at zero
// CHECK:         tile.matmul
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
