// RUN: warploom-opt %s --split-input-file -p 'tile-swap-operands' | filecheck %s

// The loads swap their axes, and the accumulator is transposed back once, after its loop.
// CHECK-LABEL: @few_rows
// CHECK:         tile.load %a[%i, %k] axes [1, 0] : !tile.reg<64x16xbf16>
// CHECK:         tile.load %b[%k, %j] axes [1, 0] : !tile.reg<128x64xbf16>
// CHECK:         tile.matmul {{.*}} : !tile.reg<128x16xf32>
// CHECK:         }
// CHECK:         tile.transpose {{.*}} : !tile.reg<16x128xf32>
func.func @few_rows(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c16 = arith.constant 16 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c16, %c128) {
    %zeros = tile.splat %zero : !tile.reg<16x128xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<16x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<16x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<16x128xf32>
      scf.yield %next : !tile.reg<16x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// This tile already fits the tensor cores.
// CHECK-LABEL: @few_columns
// CHECK-NOT:     tile.transpose
// CHECK:         func.return
func.func @few_columns(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c16 = arith.constant 16 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c16) {
    %zeros = tile.splat %zero : !tile.reg<128x16xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x16xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x16xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x16xf32>
      scf.yield %next : !tile.reg<128x16xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
