// RUN: warploom-opt %s --split-input-file -p 'tile-assign-layouts,tile-stage-exchanges' | filecheck %s

// One partial result per warp crosses shared memory.
// CHECK-LABEL: @across_warps
// CHECK:         tile.reduce max %t axis 1 groups 4 every 128
// CHECK-NEXT:    tile.alloc "exchange" managed : !tile.shared<1x4xf32>
// CHECK:         tile.write
// CHECK-NEXT:    tile.read
// CHECK-NEXT:    %m = tile.reduce max
func.func @across_warps(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {managed} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<1x1024xf32>
    %m = tile.reduce max %t axis 1 : !tile.reg<1x1xf32>
    tile.store %m, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A slice that each thread already holds is a renaming; one that shifts across threads is not.
// CHECK-LABEL: @slices
// CHECK:         %half = tile.slice
// CHECK:         tile.write %t
// CHECK:         %odd = tile.read
func.func @slices(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {managed} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<4x256xf32>
    %half = tile.slice %t at [0, 128] : !tile.reg<4x128xf32>
    %odd = tile.slice %t at [0, 1] : !tile.reg<4x128xf32>
    %s = tile.elementwise add %half, %odd : !tile.reg<4x128xf32>
    tile.store %s, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}
