// RUN: warploom-opt %s -p lower-to-tile --split-input-file --verify-diagnostics | filecheck %s

// CHECK: refusals.mlir:5:{{.*}} arith.mului_extended is not supported
func.func @unknown_function(%x: i1) -> i1 {
  %low, %high = arith.mului_extended %x, %x : i1
  return %high : i1
}

// -----

// CHECK: refusals.mlir:13:{{.*}} on i4 is not supported
func.func @unknown_format() -> tensor<8xi4> {
  %r = tensor.empty() : tensor<8xi4>
  return %r : tensor<8xi4>
}

// -----

// CHECK: refusals.mlir:22:{{.*}} a size or offset of tensor.empty depends on the elements of a tensor
func.func @size_from_data(%x: tensor<index>) -> tensor<?xf32> {
  %n = tensor.extract %x[] : tensor<index>
  %r = tensor.empty(%n) : tensor<?xf32>
  return %r : tensor<?xf32>
}

// -----

// CHECK: refusals.mlir:30:{{.*}} an axis has at most 2147483647 elements
func.func @too_long(%x: tensor<65536x65536xi8>) -> tensor<4294967296xi8> {
  %r = tensor.collapse_shape %x [[0, 1]] : tensor<65536x65536xi8> into tensor<4294967296xi8>
  return %r : tensor<4294967296xi8>
}
