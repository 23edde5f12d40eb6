// RUN: warploom-opt %s -p 'tile-expand-sparse' | filecheck %s

// A sparse left operand of a matmul stays compressed. A sparse right operand is decompressed.
// CHECK-LABEL: @both_sides
// CHECK:         tile.elementwise select
// CHECK:         %[[DENSE:.*]] = tile.elementwise select
// CHECK-NEXT:    %[[SPARSE:.*]] = tile.decompress %values at %positions
// CHECK-NEXT:    tile.matmul %[[SPARSE]], %b
// CHECK-NEXT:    tile.matmul %b, %[[DENSE]]
func.func @both_sides(%x: !tile.view<?x?xbf16>, %at: !tile.view<?x?xui16>) {
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %values = tile.load %x[%i, %i] axes [0, 1] : !tile.reg<64x32xbf16>
    %positions = tile.load %at[%i, %i] axes [0, 1] : !tile.reg<64x4xui16>
    %b = tile.load %x[%i, %i] axes [0, 1] : !tile.reg<64x64xbf16>
    %a = tile.decompress %values at %positions : !tile.reg<64x64xbf16>
    %left = tile.matmul %a, %b : !tile.reg<64x64xf32>
    %right = tile.matmul %b, %a : !tile.reg<64x64xf32>
  }
  func.return
}
