// RUN: warploom-opt %s --split-input-file -p 'tile-pad-products' | filecheck %s

// The loads read larger windows, and the accumulator is sliced once, after its loop.
// CHECK-LABEL: @odd
// CHECK:         iter_args(%acc = {{.*}}) -> (!tile.reg<128x104xf32>)
// CHECK:         tile.load {{.*}} : !tile.reg<128x64xbf16>
// CHECK:         tile.load {{.*}} : !tile.reg<64x104xbf16>
// CHECK-NOT:     tile.concat
// CHECK:         }
// CHECK-NEXT:    tile.slice {{.*}} : !tile.reg<100x100xf32>
func.func @odd(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c100 = arith.constant 100 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c100, %c100) {
    %zeros = tile.splat %zero : !tile.reg<100x100xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<100x100xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<100x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x100xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<100x100xf32>
      scf.yield %next : !tile.reg<100x100xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// Padding along K is zeros, never further elements of the array.
// CHECK-LABEL: @shallow
// CHECK:         tile.concat {{.*}} axis 1 : !tile.reg<64x32xbf16>
// CHECK:         tile.concat {{.*}} axis 0 : !tile.reg<32x64xbf16>
func.func @shallow(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c20 = arith.constant 20 : index
  %c64 = arith.constant 64 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c64, %c64) {
    %zeros = tile.splat %zero : !tile.reg<64x64xf32>
    %sum = scf.for %k = %c0 to %depth step %c20 iter_args(%acc = %zeros) -> (!tile.reg<64x64xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<64x20xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<20x64xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<64x64xf32>
      scf.yield %next : !tile.reg<64x64xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
