// RUN: warploom-opt %s --split-input-file -p 'tile-expand' | filecheck %s

// An f32 product stays f32: a loop of outer products.
// CHECK-LABEL: @f32_product
// CHECK-NOT:     tile.matmul
// CHECK:         scf.for
// CHECK:         tile.elementwise fma
func.func @f32_product(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 attributes {managed} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    %p = tile.matmul %t, %t : !tile.reg<64x64xf32>
    tile.store %p, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Four elements take two shifts.
// CHECK-LABEL: @scan
// CHECK:         tile.concat {{.*}} : !tile.reg<2x5xf32>
// CHECK:         tile.concat {{.*}} : !tile.reg<2x6xf32>
// CHECK-NOT:     tile.concat
// CHECK:         tile.store
func.func @scan(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 attributes {managed} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<2x4xf32>
    %s = tile.scan add %t axis 1 : !tile.reg<2x4xf32>
    tile.store %s, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}
