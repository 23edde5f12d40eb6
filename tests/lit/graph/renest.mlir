// RUN: warploom-opt %s -p graph-renest | filecheck %s

// The loop's range becomes a view of the array that it writes, and the store becomes the yield.
// CHECK-LABEL: @every_other
// CHECK-NOT:     scf.for
// CHECK:         %[[PART:.*]] = memref.subview %y[%{{.*}}] [4] [%{{.*}}]
// CHECK:         linalg.generic {{.*}} outs(%[[PART]]
// CHECK:           %[[ELEMENT:.*]] = memref.load %x
// CHECK-NEXT:      linalg.yield %[[ELEMENT]]
func.func @every_other(%x: memref<8xf32>, %y: memref<8xf32>) {
  affine.for %i = 1 to 8 step 2 {
    %element = affine.load %x[%i - 1] : memref<8xf32>
    affine.store %element, %y[%i] : memref<8xf32>
  }
  return
}

// This one reads the array that it writes, at another place and through another view.
// CHECK-LABEL: @through_an_alias
// CHECK-NOT:     linalg.generic
// CHECK:         scf.for
func.func @through_an_alias(%y: memref<8xf32>) {
  %x = memref.cast %y : memref<8xf32> to memref<?xf32>
  affine.for %i = 1 to 8 {
    %element = affine.load %x[%i - 1] : memref<?xf32>
    affine.store %element, %y[%i] : memref<8xf32>
  }
  return
}
