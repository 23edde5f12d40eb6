// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-stage-stores' | filecheck %s

// Each warp stores its own rows by TMA, 128 bytes of columns at a time.
// CHECK-LABEL: @by_tma
// CHECK:         tensor_map {{.*}} : !async_copy.map<16x32xf32>
// CHECK:         tile.alloc "staging" slots 2
// CHECK:         tile.slice %sum at [0, 0] : !tile.reg<128x32xf32
// CHECK:         async_copy.wait stores pending 1
// CHECK-NEXT:    warp.sync warp
// CHECK-NEXT:    tile.write
// CHECK-NEXT:    async_copy.fence
// CHECK-NEXT:    warp.sync warp
// CHECK-NEXT:    async_copy.store {{.*}} banded
// CHECK:         tile.slice %sum at [0, 224]
// CHECK:         async_copy.wait stores pending 0
func.func @by_tma(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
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
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// TMA is not used here, because it would write past rows that do not end at a multiple of 16 bytes.
// CHECK-LABEL: @ragged_rows
// CHECK-NOT:     async_copy.store
// CHECK:         tile.write
// CHECK-NEXT:    tile.flush
func.func @ragged_rows(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 8 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 8 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 8 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c256) {
    %zeros = tile.splat %zero : !tile.reg<128x256xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x256xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x256xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x256xf32>
      scf.yield %next : !tile.reg<128x256xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
