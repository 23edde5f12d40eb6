// RUN: warploom-opt %s -p 'tile-expand' | filecheck %s

// An f32 matmul stays in f32, and becomes a loop of outer products.
// CHECK-LABEL: @f32_product
// CHECK-NOT:     tile.matmul
// CHECK:         scf.for
// CHECK:         tile.elementwise fma
func.func @f32_product(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    %p = tile.matmul %t, %t : !tile.reg<64x64xf32>
    tile.store %p, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}
