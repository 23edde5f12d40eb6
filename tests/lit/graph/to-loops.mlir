// RUN: warploom-opt %s -p graph-to-loops --split-input-file | filecheck %s

// Each op becomes a formula for one element, and a reshape is arithmetic on indices.
// CHECK-LABEL: @formulas(
// CHECK-SAME:    loops.stage = "traced"
// CHECK:         %[[FLAT:.*]] = loops.tensor "tensor.expand_shape" (%p0, %p1) : !tile.view<4x8xf32>
// CHECK-NEXT:      %[[AT:.*]] = loops.index 8 * %p0 + %p1
// CHECK-NEXT:      loops.load %x[%[[AT]]]
// CHECK:         loops.tensor "linalg.generic" (%p0, %p1)
// CHECK-NEXT:      %[[ELEMENT:.*]] = loops.load %[[FLAT]][%p0, %p1]
// CHECK-NEXT:      tile.elementwise exp %[[ELEMENT]]
func.func @formulas(%x: tensor<32xf32>) -> tensor<4x8xf32> {
  %a = tensor.expand_shape %x [[0, 1]] output_shape [4, 8] : tensor<32xf32> into tensor<4x8xf32>
  %b = math.exp %a : tensor<4x8xf32>
  return %b : tensor<4x8xf32>
}

// -----

// Extents that must be equal are asserted to be, and then share one axis. Others keep their own.
// CHECK-LABEL: @equal_extents(
// CHECK:         host.assert {{.*}} "mismatched shapes
// CHECK:         loops.load %x[%[[SHARED:.*]]]
// CHECK-NEXT:    loops.load %y[%[[SHARED]]]
// CHECK:         %[[N:.*]] = tile.dim %z, 0
// CHECK-NEXT:    %[[OWN:.*]] = loops.axis p0 to %[[N]]
// CHECK:         loops.load %z[%[[OWN]]]
func.func @equal_extents(%x: tensor<?xf32>, %y: tensor<?xf32>, %z: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %a = arith.addf %x, %y : tensor<?xf32>
  %b = math.exp %z : tensor<?xf32>
  return %a, %b : tensor<?xf32>, tensor<?xf32>
}

// -----

// An update of a memref's row is a kernel over that row alone, which writes in place.
// CHECK-LABEL: @row_of_a_memref(
// CHECK:         %p0 = loops.axis p0 to %c64
// CHECK:         loops.kernel {{.*}} (%p0) {
// CHECK:           loops.store %{{.*}}, %cache[%c5, %p0]
// CHECK-NOT:     loops.kernel
func.func @row_of_a_memref(%cache: memref<1000x64xf32>, %row: memref<64xf32>) {
  %place = memref.subview %cache[5, 0] [1, 64] [1, 1] : memref<1000x64xf32> to memref<64xf32, strided<[1], offset: 320>>
  memref.copy %row, %place : memref<64xf32> to memref<64xf32, strided<[1], offset: 320>>
  return
}

// -----

// A tensor argument is not the program's to overwrite, so the same update stays a formula.
// CHECK-LABEL: @row_of_a_tensor(
// CHECK-NOT:     loops.kernel
// CHECK:         loops.tensor "tensor.insert_slice" {{.*}} : !tile.view<1000x64xf32>
// CHECK:           tile.elementwise select
// CHECK-NOT:     loops.kernel
func.func @row_of_a_tensor(%cache: tensor<1000x64xf32>, %row: tensor<64xf32>) -> tensor<1000x64xf32> {
  %new = tensor.insert_slice %row into %cache[5, 0] [1, 64] [1, 1] : tensor<64xf32> into tensor<1000x64xf32>
  return %new : tensor<1000x64xf32>
}

// -----

// A scatter into a tensor copies it first, and then updates the copy atomically, at checked indices.
// CHECK-LABEL: @scatter(
// CHECK:         loops.check {{.*}} else "an index of tm_tensor.scatter is out of range"
// CHECK:         %[[COPY:.*]] = loops.buffer mutable
// CHECK:           loops.store %{{.*}}, %[[COPY]][%{{.*}}]{{$}}
// CHECK:           loops.store %{{.*}}, %[[COPY]][%{{.*}}] with add
func.func @scatter(%u: tensor<8xf32>, %i: tensor<8x1xi32>, %x: tensor<100xf32>) -> tensor<100xf32> {
  %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
      ins(%u, %i : tensor<8xf32>, tensor<8x1xi32>) outs(%x : tensor<100xf32>) {
  ^bb0(%new: f32, %old: f32):
    %sum = arith.addf %new, %old : f32
    tm_tensor.yield %sum : f32
  } -> tensor<100xf32>
  return %y : tensor<100xf32>
}
