// RUN: warploom-opt %s --split-input-file | filecheck %s

// A matmul keeps its maps, unless they are the usual ones. A dropped name becomes maps.
// CHECK-LABEL: @matmul_maps
// CHECK-NEXT:    linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d1, d2)>, {{.*}}] ins(%a, %a
// CHECK-NEXT:    linalg.matmul ins(%a, %a
// CHECK-NEXT:    linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, {{.*}}] ins(%a, %a
!in = tensor<4x4xbf16>
!out = tensor<4x4xf32>
#a = affine_map<(m, n, k) -> (m, k)>
#c = affine_map<(m, n, k) -> (m, n)>
func.func @matmul_maps(%a: !in, %c: !out) {
  %0 = linalg.matmul indexing_maps = [#a, affine_map<(m, n, k) -> (n, k)>, #c] ins(%a, %a : !in, !in) outs(%c : !out) -> !out
  %1 = linalg.matmul indexing_maps = [#a, affine_map<(m, n, k) -> (k, n)>, #c] ins(%a, %a : !in, !in) outs(%c : !out) -> !out
  %2 = linalg.matmul_transpose_a ins(%a, %a : !in, !in) outs(%c : !out) -> !out
  return
}

// -----

// Older spellings of elementwise ops print as today's.
// CHECK-LABEL: @elementwise
// CHECK-NEXT:    linalg.elementwise <exp> ins(%x
// CHECK-NEXT:    linalg.elementwise <max_signed> ins(%x, %x
// CHECK-NEXT:    linalg.map ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) (%e: f32, %{{.*}}: f32)
!t = tensor<4xf32>
func.func @elementwise(%x: !t) {
  %0 = linalg.elementwise kind=#linalg.elementwise_kind<exp> ins(%x : !t) outs(%x : !t) -> !t
  %1 = linalg.max ins(%x, %x : !t, !t) outs(%x : !t) -> !t
  %2 = linalg.map ins(%x : !t) outs(%x : !t) (%e: f32) {
    linalg.yield %e : f32
  }
  return
}

// -----

// Arithmetic on whole tensors becomes a generic; choosing between two tensors does not.
// CHECK-LABEL: @whole_tensors
// CHECK:         tensor.dim %x
// CHECK-NEXT:    tensor.empty({{.*}}) : tensor<?xi1>
// CHECK-NEXT:    linalg.generic
// CHECK:           arith.cmpf olt, {{.*}} : f32
// CHECK:         } -> tensor<?xi1>
// CHECK-NEXT:    arith.select %c, %x, %x : tensor<?xf32>
func.func @whole_tensors(%x: tensor<?xf32>, %c: i1) {
  %0 = arith.cmpf olt, %x, %x : tensor<?xf32>
  %1 = arith.select %c, %x, %x : tensor<?xf32>
  return
}

// -----

// CHECK-LABEL: @forall
// CHECK:         scf.for %[[I:.*]] = %{{.*}} to %n step %{{.*}} iter_args(%[[T:.*]] = %x)
// CHECK-NEXT:      %[[NEXT:.*]] = tensor.insert_slice %part into %[[T]][%[[I]]]
// CHECK-NEXT:      scf.yield %[[NEXT]]
func.func @forall(%x: tensor<?xf32>, %part: tensor<2xf32>, %n: index) {
  %0 = scf.forall (%i) = (0) to (%n) step (2) shared_outs(%t = %x) -> (tensor<?xf32>) {
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %part into %t[%i] [2] [1] : tensor<2xf32> into tensor<?xf32>
    }
  }
  return
}

// -----

// CHECK-LABEL: @windows_and_axes
// CHECK-NEXT:    linalg.pooling_nwc_max {strides = dense<2> : tensor<1xi64>} ins
// CHECK-NEXT:    linalg.transpose {{.*}} permutation = [2, 0, 1]
// CHECK-NEXT:    linalg.reduce {{.*}} dimensions = [0, 2] (%[[ELEMENT:.*]]: f32, %[[SUM:.*]]: f32)
// CHECK-NEXT:      arith.addf %[[SUM]], %[[ELEMENT]]
// CHECK:         linalg.softmax dimension(0)
func.func @windows_and_axes(%x: tensor<1x7x2xf32>, %w: tensor<3xf32>, %y: tensor<1x3x2xf32>, %z: tensor<2x1x3xf32>) {
  %0 = linalg.pooling_nwc_max {strides = dense<2> : tensor<1xi64>} ins(%x, %w : tensor<1x7x2xf32>, tensor<3xf32>)
      outs(%y : tensor<1x3x2xf32>) -> tensor<1x3x2xf32>
  %1 = linalg.transpose ins(%y : tensor<1x3x2xf32>) outs(%z : tensor<2x1x3xf32>) permutation = [2, 0, 1]
  %2 = linalg.reduce { arith.addf } ins(%y : tensor<1x3x2xf32>) outs(%w : tensor<3xf32>) dimensions = [0, 2]
  %3 = linalg.softmax dimension(0) ins(%w : tensor<3xf32>) outs(%w : tensor<3xf32>) -> tensor<3xf32>
  return
}
