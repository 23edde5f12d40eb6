// Named linalg ops, each beside the linalg.generic that upstream MLIR makes of it
// (iree-opt 3.14.0 --linalg-generalize-named-ops).
func.func @named(%a: tensor<5xf16>, %b: tensor<5xf16>, %out: tensor<f32>) -> tensor<f32> {
  %r = linalg.dot ins(%a, %b : tensor<5xf16>, tensor<5xf16>) outs(%out : tensor<f32>) -> tensor<f32>
  return %r : tensor<f32>
}
func.func @generic(%arg0: tensor<5xf16>, %arg1: tensor<5xf16>, %arg2: tensor<f32>) -> tensor<f32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> ()>], iterator_types = ["reduction"]} ins(%arg0, %arg1 : tensor<5xf16>, tensor<5xf16>) outs(%arg2 : tensor<f32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> ()>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<f32>
  return %0 : tensor<f32>
}
// -----
func.func @named(%a: tensor<3x5xf16>, %b: tensor<5xf16>, %out: tensor<3xf32>) -> tensor<3xf32> {
  %r = linalg.matvec ins(%a, %b : tensor<3x5xf16>, tensor<5xf16>) outs(%out : tensor<3xf32>) -> tensor<3xf32>
  return %r : tensor<3xf32>
}
func.func @generic(%arg0: tensor<3x5xf16>, %arg1: tensor<5xf16>, %arg2: tensor<3xf32>) -> tensor<3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0)>], iterator_types = ["parallel", "reduction"]} ins(%arg0, %arg1 : tensor<3x5xf16>, tensor<5xf16>) outs(%arg2 : tensor<3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
// -----
func.func @named(%a: tensor<5xf16>, %b: tensor<5x4xf16>, %out: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.vecmat ins(%a, %b : tensor<5xf16>, tensor<5x4xf16>) outs(%out : tensor<4xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}
func.func @generic(%arg0: tensor<5xf16>, %arg1: tensor<5x4xf16>, %arg2: tensor<4xf32>) -> tensor<4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0)>], iterator_types = ["parallel", "reduction"]} ins(%arg0, %arg1 : tensor<5xf16>, tensor<5x4xf16>) outs(%arg2 : tensor<4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
// -----
func.func @named(%a: tensor<3x5xf16>, %b: tensor<5x4xf16>, %out: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<3x5xf16>, tensor<5x4xf16>) outs(%out : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
func.func @generic(%arg0: tensor<3x5xf16>, %arg1: tensor<5x4xf16>, %arg2: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<3x5xf16>, tensor<5x4xf16>) outs(%arg2 : tensor<3x4xf32>) {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}
// -----
func.func @named(%a: tensor<3x5xi8>, %b: tensor<5x4xi8>, %c: i32, %d: i32, %out: tensor<3x4xi32>) -> tensor<3x4xi32> {
  %r = linalg.quantized_matmul ins(%a, %b, %c, %d : tensor<3x5xi8>, tensor<5x4xi8>, i32, i32) outs(%out : tensor<3x4xi32>) -> tensor<3x4xi32>
  return %r : tensor<3x4xi32>
}
func.func @generic(%arg0: tensor<3x5xi8>, %arg1: tensor<5x4xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<3x4xi32>) -> tensor<3x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> ()>, affine_map<(d0, d1, d2) -> ()>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<3x5xi8>, tensor<5x4xi8>, i32, i32) outs(%arg4 : tensor<3x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> ()>, affine_map<(d0, d1, d2) -> ()>, affine_map<(d0, d1, d2) -> (d0, d1)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<3x4xi32>
  return %0 : tensor<3x4xi32>
}
// -----
func.func @named(%a: tensor<2x2x3x5xf16>, %b: tensor<3x2x4x5xf16>, %out: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %r = linalg.mmt4d ins(%a, %b : tensor<2x2x3x5xf16>, tensor<3x2x4x5xf16>) outs(%out : tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32>
  return %r : tensor<2x3x3x4xf32>
}
func.func @generic(%arg0: tensor<2x2x3x5xf16>, %arg1: tensor<3x2x4x5xf16>, %arg2: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d2, d3, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d1, d2, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d3, d4)>], iterator_types = ["parallel", "parallel", "reduction", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x2x3x5xf16>, tensor<3x2x4x5xf16>) outs(%arg2 : tensor<2x3x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d2, d3, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d1, d2, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x3x4xf32>
  return %0 : tensor<2x3x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x5xf16>, %b: tensor<2x5xf16>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.batch_matvec ins(%a, %b : tensor<2x3x5xf16>, tensor<2x5xf16>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3x5xf16>, %arg1: tensor<2x5xf16>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x5xf16>, tensor<2x5xf16>) outs(%arg2 : tensor<2x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x5xf16>, %b: tensor<2x5x4xf16>, %out: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %r = linalg.batch_vecmat ins(%a, %b : tensor<2x5xf16>, tensor<2x5x4xf16>) outs(%out : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %r : tensor<2x4xf32>
}
func.func @generic(%arg0: tensor<2x5xf16>, %arg1: tensor<2x5x4xf16>, %arg2: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d0, d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x5xf16>, tensor<2x5x4xf16>) outs(%arg2 : tensor<2x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d0, d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4xf32>
  return %0 : tensor<2x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x5xf16>, %b: tensor<2x5x4xf16>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.batch_matmul ins(%a, %b : tensor<2x3x5xf16>, tensor<2x5x4xf16>) outs(%out : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x5xf16>, %arg1: tensor<2x5x4xf16>, %arg2: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x5xf16>, tensor<2x5x4xf16>) outs(%arg2 : tensor<2x3x4xf32>) {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x5xi8>, %b: tensor<2x5x4xi8>, %c: i32, %d: i32, %out: tensor<2x3x4xi32>) -> tensor<2x3x4xi32> {
  %r = linalg.quantized_batch_matmul ins(%a, %b, %c, %d : tensor<2x3x5xi8>, tensor<2x5x4xi8>, i32, i32) outs(%out : tensor<2x3x4xi32>) -> tensor<2x3x4xi32>
  return %r : tensor<2x3x4xi32>
}
func.func @generic(%arg0: tensor<2x3x5xi8>, %arg1: tensor<2x5x4xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4xi32>) -> tensor<2x3x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x3x5xi8>, tensor<2x5x4xi8>, i32, i32) outs(%arg4 : tensor<2x3x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4xi32>
  return %0 : tensor<2x3x4xi32>
}
// -----
func.func @named(%a: tensor<2x3x5xf16>, %b: tensor<2x5x4xf16>, %out: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %r = linalg.batch_reduce_matmul ins(%a, %b : tensor<2x3x5xf16>, tensor<2x5x4xf16>) outs(%out : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x5xf16>, %arg1: tensor<2x5x4xf16>, %arg2: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d1, d2)>], iterator_types = ["reduction", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x5xf16>, tensor<2x5x4xf16>) outs(%arg2 : tensor<3x4xf32>) {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}
// -----
func.func @named(%a: tensor<2x2x2x3x5xf16>, %b: tensor<2x3x2x4x5xf16>, %out: tensor<2x2x3x3x4xf32>) -> tensor<2x2x3x3x4xf32> {
  %r = linalg.batch_mmt4d ins(%a, %b : tensor<2x2x2x3x5xf16>, tensor<2x3x2x4x5xf16>) outs(%out : tensor<2x2x3x3x4xf32>) -> tensor<2x2x3x3x4xf32>
  return %r : tensor<2x2x3x3x4xf32>
}
func.func @generic(%arg0: tensor<2x2x2x3x5xf16>, %arg1: tensor<2x3x2x4x5xf16>, %arg2: tensor<2x2x3x3x4xf32>) -> tensor<2x2x3x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d3, d4, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d2, d3, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d4, d5)>], iterator_types = ["parallel", "parallel", "parallel", "reduction", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x2x2x3x5xf16>, tensor<2x3x2x4x5xf16>) outs(%arg2 : tensor<2x2x3x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d3, d4, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d2, d3, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d4, d5)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x3x3x4xf32>
  return %0 : tensor<2x2x3x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3x3x4xf16>, %out: tensor<2x4x4xf32>) -> tensor<2x4x4xf32> {
  %r = linalg.conv_1d_nwc_wcf {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3x3x4xf16>) outs(%out : tensor<2x4x4xf32>) -> tensor<2x4x4xf32>
  return %r : tensor<2x4x4xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3x3x4xf16>, %arg2: tensor<2x4x4xf32>) -> tensor<2x4x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d3 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d3, d4, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3x3x4xf16>) outs(%arg2 : tensor<2x4x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d3 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d3, d4, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x4xf32>
  return %0 : tensor<2x4x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x13xf16>, %b: tensor<4x3x3xf16>, %out: tensor<2x4x4xf32>) -> tensor<2x4x4xf32> {
  %r = linalg.conv_1d_ncw_fcw {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x3x13xf16>, tensor<4x3x3xf16>) outs(%out : tensor<2x4x4xf32>) -> tensor<2x4x4xf32>
  return %r : tensor<2x4x4xf32>
}
func.func @generic(%arg0: tensor<2x3x13xf16>, %arg1: tensor<4x3x3xf16>, %arg2: tensor<2x4x4xf32>) -> tensor<2x4x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d2 * 2 + d4 * 3)>, affine_map<(d0, d1, d2, d3, d4) -> (d1, d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x13xf16>, tensor<4x3x3xf16>) outs(%arg2 : tensor<2x4x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d2 * 2 + d4 * 3)>, affine_map<(d0, d1, d2, d3, d4) -> (d1, d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x4xf32>
  return %0 : tensor<2x4x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3x3x4xf16>, %out: tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32> {
  %r = linalg.conv_2d_nhwc_hwcf {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3x3x4xf16>) outs(%out : tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32>
  return %r : tensor<2x3x4x4xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3x3x4xf16>, %arg2: tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d4, d5, d6, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3x3x4xf16>) outs(%arg2 : tensor<2x3x4x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d4, d5, d6, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4x4xf32>
  return %0 : tensor<2x3x4x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<4x2x3x3xf16>, %out: tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32> {
  %r = linalg.conv_2d_nhwc_fhwc {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<4x2x3x3xf16>) outs(%out : tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32>
  return %r : tensor<2x3x4x4xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<4x2x3x3xf16>, %arg2: tensor<2x3x4x4xf32>) -> tensor<2x3x4x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<4x2x3x3xf16>) outs(%arg2 : tensor<2x3x4x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4x4xf32>
  return %0 : tensor<2x3x4x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x8x13xf16>, %b: tensor<4x3x2x3xf16>, %out: tensor<2x4x3x4xf32>) -> tensor<2x4x3x4xf32> {
  %r = linalg.conv_2d_nchw_fchw {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x3x8x13xf16>, tensor<4x3x2x3xf16>) outs(%out : tensor<2x4x3x4xf32>) -> tensor<2x4x3x4xf32>
  return %r : tensor<2x4x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x8x13xf16>, %arg1: tensor<4x3x2x3xf16>, %arg2: tensor<2x4x3x4xf32>) -> tensor<2x4x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d4, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d1, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x8x13xf16>, tensor<4x3x2x3xf16>) outs(%arg2 : tensor<2x4x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d4, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d1, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x3x4xf32>
  return %0 : tensor<2x4x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x2x3x8x13xf16>, %b: tensor<4x2x3x2x3xf16>, %out: tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32> {
  %r = linalg.conv_2d_ngchw_fgchw {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x2x3x8x13xf16>, tensor<4x2x3x2x3xf16>) outs(%out : tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32>
  return %r : tensor<2x2x4x3x4xf32>
}
func.func @generic(%arg0: tensor<2x2x3x8x13xf16>, %arg1: tensor<4x2x3x2x3xf16>, %arg2: tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d2, d1, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x2x3x8x13xf16>, tensor<4x2x3x2x3xf16>) outs(%arg2 : tensor<2x2x4x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d2, d1, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x4x3x4xf32>
  return %0 : tensor<2x2x4x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x2x3x8x13xf16>, %b: tensor<2x4x3x2x3xf16>, %out: tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32> {
  %r = linalg.conv_2d_ngchw_gfchw {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x2x3x8x13xf16>, tensor<2x4x3x2x3xf16>) outs(%out : tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32>
  return %r : tensor<2x2x4x3x4xf32>
}
func.func @generic(%arg0: tensor<2x2x3x8x13xf16>, %arg1: tensor<2x4x3x2x3xf16>, %arg2: tensor<2x2x4x3x4xf32>) -> tensor<2x2x4x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d1, d2, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x2x3x8x13xf16>, tensor<2x4x3x2x3xf16>) outs(%arg2 : tensor<2x2x4x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d1, d2, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x4x3x4xf32>
  return %0 : tensor<2x2x4x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x2x3xf16>, %b: tensor<2x4x2x3x3xf16>, %out: tensor<2x3x4x2x4xf32>) -> tensor<2x3x4x2x4xf32> {
  %r = linalg.conv_2d_nhwgc_gfhwc {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x2x3xf16>, tensor<2x4x2x3x3xf16>) outs(%out : tensor<2x3x4x2x4xf32>) -> tensor<2x3x4x2x4xf32>
  return %r : tensor<2x3x4x2x4xf32>
}
func.func @generic(%arg0: tensor<2x8x13x2x3xf16>, %arg1: tensor<2x4x2x3x3xf16>, %arg2: tensor<2x3x4x2x4xf32>) -> tensor<2x3x4x2x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d3, d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x2x3xf16>, tensor<2x4x2x3x3xf16>) outs(%arg2 : tensor<2x3x4x2x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d3, d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4x2x4xf32>
  return %0 : tensor<2x3x4x2x4xf32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3x3x4xf16>, %out: tensor<2x2x3x4x4xf32>) -> tensor<2x2x3x4x4xf32> {
  %r = linalg.conv_3d_ndhwc_dhwcf {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3x4xf16>) outs(%out : tensor<2x2x3x4x4xf32>) -> tensor<2x2x3x4x4xf32>
  return %r : tensor<2x2x3x4x4xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3x3x4xf16>, %arg2: tensor<2x2x3x4x4xf32>) -> tensor<2x2x3x4x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3x4xf16>) outs(%arg2 : tensor<2x2x3x4x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x3x4x4xf32>
  return %0 : tensor<2x2x3x4x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x6x8x13xf16>, %b: tensor<4x3x3x2x3xf16>, %out: tensor<2x4x2x3x4xf32>) -> tensor<2x4x2x3x4xf32> {
  %r = linalg.conv_3d_ncdhw_fcdhw {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x3x6x8x13xf16>, tensor<4x3x3x2x3xf16>) outs(%out : tensor<2x4x2x3x4xf32>) -> tensor<2x4x2x3x4xf32>
  return %r : tensor<2x4x2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x6x8x13xf16>, %arg1: tensor<4x3x3x2x3xf16>, %arg2: tensor<2x4x2x3x4xf32>) -> tensor<2x4x2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d5, d2 + d6 * 2, d3 * 3 + d7, d4 * 2 + d8 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d1, d5, d6, d7, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x6x8x13xf16>, tensor<4x3x3x2x3xf16>) outs(%arg2 : tensor<2x4x2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d5, d2 + d6 * 2, d3 * 3 + d7, d4 * 2 + d8 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d1, d5, d6, d7, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x2x3x4xf32>
  return %0 : tensor<2x4x2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<2x3x3x4xi8>, %c: i32, %d: i32, %out: tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32> {
  %r = linalg.conv_2d_nhwc_hwcf_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x8x13x3xi8>, tensor<2x3x3x4xi8>, i32, i32) outs(%out : tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32>
  return %r : tensor<2x3x4x4xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<2x3x3x4xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d4, d5, d6, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x8x13x3xi8>, tensor<2x3x3x4xi8>, i32, i32) outs(%arg4 : tensor<2x3x4x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d4, d5, d6, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4x4xi32>
  return %0 : tensor<2x3x4x4xi32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<4x2x3x3xi8>, %c: i32, %d: i32, %out: tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32> {
  %r = linalg.conv_2d_nhwc_fhwc_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x8x13x3xi8>, tensor<4x2x3x3xi8>, i32, i32) outs(%out : tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32>
  return %r : tensor<2x3x4x4xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<4x2x3x3xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4x4xi32>) -> tensor<2x3x4x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x8x13x3xi8>, tensor<4x2x3x3xi8>, i32, i32) outs(%arg4 : tensor<2x3x4x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4x4xi32>
  return %0 : tensor<2x3x4x4xi32>
}
// -----
func.func @named(%a: tensor<2x3x8x13xi8>, %b: tensor<4x3x2x3xi8>, %c: i32, %d: i32, %out: tensor<2x4x3x4xi32>) -> tensor<2x4x3x4xi32> {
  %r = linalg.conv_2d_nchw_fchw_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x3x8x13xi8>, tensor<4x3x2x3xi8>, i32, i32) outs(%out : tensor<2x4x3x4xi32>) -> tensor<2x4x3x4xi32>
  return %r : tensor<2x4x3x4xi32>
}
func.func @generic(%arg0: tensor<2x3x8x13xi8>, %arg1: tensor<4x3x2x3xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x4x3x4xi32>) -> tensor<2x4x3x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d4, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d1, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x3x8x13xi8>, tensor<4x3x2x3xi8>, i32, i32) outs(%arg4 : tensor<2x4x3x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d4, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d1, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x4x3x4xi32>
  return %0 : tensor<2x4x3x4xi32>
}
// -----
func.func @named(%a: tensor<2x2x3x8x13xi8>, %b: tensor<2x4x3x2x3xi8>, %c: i32, %d: i32, %out: tensor<2x2x4x3x4xi32>) -> tensor<2x2x4x3x4xi32> {
  %r = linalg.conv_2d_ngchw_gfchw_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x2x3x8x13xi8>, tensor<2x4x3x2x3xi8>, i32, i32) outs(%out : tensor<2x2x4x3x4xi32>) -> tensor<2x2x4x3x4xi32>
  return %r : tensor<2x2x4x3x4xi32>
}
func.func @generic(%arg0: tensor<2x2x3x8x13xi8>, %arg1: tensor<2x4x3x2x3xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x2x4x3x4xi32>) -> tensor<2x2x4x3x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d1, d2, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x2x3x8x13xi8>, tensor<2x4x3x2x3xi8>, i32, i32) outs(%arg4 : tensor<2x2x4x3x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d5, d3 * 3 + d6, d4 * 2 + d7 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d1, d2, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x2x4x3x4xi32>
  return %0 : tensor<2x2x4x3x4xi32>
}
// -----
func.func @named(%a: tensor<2x8x13x2x3xi8>, %b: tensor<2x4x2x3x3xi8>, %c: i32, %d: i32, %out: tensor<2x3x4x2x4xi32>) -> tensor<2x3x4x2x4xi32> {
  %r = linalg.conv_2d_nhwgc_gfhwc_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x8x13x2x3xi8>, tensor<2x4x2x3x3xi8>, i32, i32) outs(%out : tensor<2x3x4x2x4xi32>) -> tensor<2x3x4x2x4xi32>
  return %r : tensor<2x3x4x2x4xi32>
}
func.func @generic(%arg0: tensor<2x8x13x2x3xi8>, %arg1: tensor<2x4x2x3x3xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4x2x4xi32>) -> tensor<2x3x4x2x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d3, d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x8x13x2x3xi8>, tensor<2x4x2x3x3xi8>, i32, i32) outs(%arg4 : tensor<2x3x4x2x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d3, d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4x2x4xi32>
  return %0 : tensor<2x3x4x2x4xi32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xi8>, %b: tensor<3x2x3x3x4xi8>, %c: i32, %d: i32, %out: tensor<2x2x3x4x4xi32>) -> tensor<2x2x3x4x4xi32> {
  %r = linalg.conv_3d_ndhwc_dhwcf_q {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b, %c, %d : tensor<2x6x8x13x3xi8>, tensor<3x2x3x3x4xi8>, i32, i32) outs(%out : tensor<2x2x3x4x4xi32>) -> tensor<2x2x3x4x4xi32>
  return %r : tensor<2x2x3x4x4xi32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xi8>, %arg1: tensor<3x2x3x3x4xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x2x3x4x4xi32>) -> tensor<2x2x3x4x4xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x6x8x13x3xi8>, tensor<3x2x3x3x4xi8>, i32, i32) outs(%arg4 : tensor<2x2x3x4x4xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x2x3x4x4xi32>
  return %0 : tensor<2x2x3x4x4xi32>
}
// -----
func.func @named(%a: tensor<6xf16>, %b: tensor<3xf16>, %out: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.conv_1d ins(%a, %b : tensor<6xf16>, tensor<3xf16>) outs(%out : tensor<4xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}
func.func @generic(%arg0: tensor<6xf16>, %arg1: tensor<3xf16>, %arg2: tensor<4xf32>) -> tensor<4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0 + d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0)>], iterator_types = ["parallel", "reduction"]} ins(%arg0, %arg1 : tensor<6xf16>, tensor<3xf16>) outs(%arg2 : tensor<4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1) -> (d0 + d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
// -----
func.func @named(%a: tensor<4x6xf16>, %b: tensor<2x3xf16>, %out: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %r = linalg.conv_2d ins(%a, %b : tensor<4x6xf16>, tensor<2x3xf16>) outs(%out : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}
func.func @generic(%arg0: tensor<4x6xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0 + d2, d1 + d3)>, affine_map<(d0, d1, d2, d3) -> (d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<4x6xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0 + d2, d1 + d3)>, affine_map<(d0, d1, d2, d3) -> (d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}
// -----
func.func @named(%a: tensor<4x4x6xf16>, %b: tensor<3x2x3xf16>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.conv_3d ins(%a, %b : tensor<4x4x6xf16>, tensor<3x2x3xf16>) outs(%out : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<4x4x6xf16>, %arg1: tensor<3x2x3xf16>, %arg2: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0 + d3, d1 + d4, d2 + d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d3, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<4x4x6xf16>, tensor<3x2x3xf16>) outs(%arg2 : tensor<2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0 + d3, d1 + d4, d2 + d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d3, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3x3xf16>, %out: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %r = linalg.depthwise_conv_1d_nwc_wc {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3x3xf16>) outs(%out : tensor<2x4x3xf32>) -> tensor<2x4x3xf32>
  return %r : tensor<2x4x3xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3x3xf16>, %arg2: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3x3xf16>) outs(%arg2 : tensor<2x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x3xf32>
  return %0 : tensor<2x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x3x13xf16>, %b: tensor<3x3xf16>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.depthwise_conv_1d_ncw_cw {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x3x13xf16>, tensor<3x3xf16>) outs(%out : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x13xf16>, %arg1: tensor<3x3xf16>, %arg2: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d2, d1 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d2, d1)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x13xf16>, tensor<3x3xf16>) outs(%arg2 : tensor<2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d2, d1 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d2, d1)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3x3x2xf16>, %out: tensor<2x4x3x2xf32>) -> tensor<2x4x3x2xf32> {
  %r = linalg.depthwise_conv_1d_nwc_wcm {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3x3x2xf16>) outs(%out : tensor<2x4x3x2xf32>) -> tensor<2x4x3x2xf32>
  return %r : tensor<2x4x3x2xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3x3x2xf16>, %arg2: tensor<2x4x3x2xf32>) -> tensor<2x4x3x2xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d4 * 3, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d4, d2, d3)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3x3x2xf16>) outs(%arg2 : tensor<2x4x3x2xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d4 * 3, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d4, d2, d3)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x4x3x2xf32>
  return %0 : tensor<2x4x3x2xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3x3xf16>, %out: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %r = linalg.depthwise_conv_2d_nhwc_hwc {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3x3xf16>) outs(%out : tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32>
  return %r : tensor<2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3x3xf16>, %arg2: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3x3xf16>) outs(%arg2 : tensor<2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4x3xf32>
  return %0 : tensor<2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x3x8x13xf16>, %b: tensor<3x2x3xf16>, %out: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %r = linalg.depthwise_conv_2d_nchw_chw {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x3x8x13xf16>, tensor<3x2x3xf16>) outs(%out : tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32>
  return %r : tensor<2x3x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x8x13xf16>, %arg1: tensor<3x2x3xf16>, %arg2: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d3, d1 * 3 + d4, d2 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d3, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d3, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x8x13xf16>, tensor<3x2x3xf16>) outs(%arg2 : tensor<2x3x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d3, d1 * 3 + d4, d2 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d3, d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d3, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x3x4xf32>
  return %0 : tensor<2x3x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3x3x2xf16>, %out: tensor<2x3x4x3x2xf32>) -> tensor<2x3x4x3x2xf32> {
  %r = linalg.depthwise_conv_2d_nhwc_hwcm {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3x3x2xf16>) outs(%out : tensor<2x3x4x3x2xf32>) -> tensor<2x3x4x3x2xf32>
  return %r : tensor<2x3x4x3x2xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3x3x2xf16>, %arg2: tensor<2x3x4x3x2xf32>) -> tensor<2x3x4x3x2xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d5, d6, d3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3x3x2xf16>) outs(%arg2 : tensor<2x3x4x3x2xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d5, d6, d3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x4x3x2xf32>
  return %0 : tensor<2x3x4x3x2xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<2x3x3xi8>, %c: i32, %d: i32, %out: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %r = linalg.depthwise_conv_2d_nhwc_hwc_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x8x13x3xi8>, tensor<2x3x3xi8>, i32, i32) outs(%out : tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32>
  return %r : tensor<2x3x4x3xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<2x3x3xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x8x13x3xi8>, tensor<2x3x3xi8>, i32, i32) outs(%arg4 : tensor<2x3x4x3xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4x3xi32>
  return %0 : tensor<2x3x4x3xi32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<2x3x3x2xi8>, %c: i32, %d: i32, %out: tensor<2x3x4x3x2xi32>) -> tensor<2x3x4x3x2xi32> {
  %r = linalg.depthwise_conv_2d_nhwc_hwcm_q {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b, %c, %d : tensor<2x8x13x3xi8>, tensor<2x3x3x2xi8>, i32, i32) outs(%out : tensor<2x3x4x3x2xi32>) -> tensor<2x3x4x3x2xi32>
  return %r : tensor<2x3x4x3x2xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<2x3x3x2xi8>, %arg2: i32, %arg3: i32, %arg4: tensor<2x3x4x3x2xi32>) -> tensor<2x3x4x3x2xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d5, d6, d3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1, %arg2, %arg3 : tensor<2x8x13x3xi8>, tensor<2x3x3x2xi8>, i32, i32) outs(%arg4 : tensor<2x3x4x3x2xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 * 3 + d5, d2 * 2 + d6 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d5, d6, d3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> ()>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: i8, %in_0: i8, %in_1: i32, %in_2: i32, %out: i32):
    %1 = arith.extsi %in : i8 to i32
    %2 = arith.subi %1, %in_1 : i32
    %3 = arith.extsi %in_0 : i8 to i32
    %4 = arith.subi %3, %in_2 : i32
    %5 = arith.muli %2, %4 : i32
    %6 = arith.addi %out, %5 : i32
    linalg.yield %6 : i32
  } -> tensor<2x3x4x3x2xi32>
  return %0 : tensor<2x3x4x3x2xi32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3x3xf16>, %out: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %r = linalg.depthwise_conv_3d_ndhwc_dhwc {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3xf16>) outs(%out : tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32>
  return %r : tensor<2x2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3x3xf16>, %arg2: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d4 * 2, d2 * 3 + d5, d3 * 2 + d6 * 3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d7)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "parallel"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3xf16>) outs(%arg2 : tensor<2x2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d4 * 2, d2 * 3 + d5, d3 * 2 + d6 * 3, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d4, d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d7)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x3x4x3xf32>
  return %0 : tensor<2x2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x3x6x8x13xf16>, %b: tensor<3x3x2x3xf16>, %out: tensor<2x3x2x3x4xf32>) -> tensor<2x3x2x3x4xf32> {
  %r = linalg.depthwise_conv_3d_ncdhw_cdhw {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x3x6x8x13xf16>, tensor<3x3x2x3xf16>) outs(%out : tensor<2x3x2x3x4xf32>) -> tensor<2x3x2x3x4xf32>
  return %r : tensor<2x3x2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x6x8x13xf16>, %arg1: tensor<3x3x2x3xf16>, %arg2: tensor<2x3x2x3x4xf32>) -> tensor<2x3x2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d7, d1 + d4 * 2, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d7, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d7, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "parallel"]} ins(%arg0, %arg1 : tensor<2x3x6x8x13xf16>, tensor<3x3x2x3xf16>) outs(%arg2 : tensor<2x3x2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d7, d1 + d4 * 2, d2 * 3 + d5, d3 * 2 + d6 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d7, d4, d5, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d7, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3x2x3x4xf32>
  return %0 : tensor<2x3x2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3x3x2xf16>, %out: tensor<2x2x3x4x3x2xf32>) -> tensor<2x2x3x4x3x2xf32> {
  %r = linalg.depthwise_conv_3d_ndhwc_dhwcm {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3x2xf16>) outs(%out : tensor<2x2x3x4x3x2xf32>) -> tensor<2x2x3x4x3x2xf32>
  return %r : tensor<2x2x3x4x3x2xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3x3x2xf16>, %arg2: tensor<2x2x3x4x3x2xf32>) -> tensor<2x2x3x4x3x2xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d8, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction", "parallel"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3x3x2xf16>) outs(%arg2 : tensor<2x2x3x4x3x2xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d8)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d5, d6, d7, d8, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7, d8) -> (d0, d1, d2, d3, d8, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.extf %in_0 : f16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x2x3x4x3x2xf32>
  return %0 : tensor<2x2x3x4x3x2xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3xf16>, %out: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %r = linalg.pooling_nwc_sum {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3xf16>) outs(%out : tensor<2x4x3xf32>) -> tensor<2x4x3xf32>
  return %r : tensor<2x4x3xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3xf16>, %arg2: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3xf16>) outs(%arg2 : tensor<2x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x4x3xf32>
  return %0 : tensor<2x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3xf16>, %out: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %r = linalg.pooling_nwc_max {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3xf16>) outs(%out : tensor<2x4x3xf32>) -> tensor<2x4x3xf32>
  return %r : tensor<2x4x3xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3xf16>, %arg2: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3xf16>) outs(%arg2 : tensor<2x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.maximumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x4x3xf32>
  return %0 : tensor<2x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xf16>, %b: tensor<3xf16>, %out: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %r = linalg.pooling_nwc_min {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xf16>, tensor<3xf16>) outs(%out : tensor<2x4x3xf32>) -> tensor<2x4x3xf32>
  return %r : tensor<2x4x3xf32>
}
func.func @generic(%arg0: tensor<2x13x3xf16>, %arg1: tensor<3xf16>, %arg2: tensor<2x4x3xf32>) -> tensor<2x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xf16>, tensor<3xf16>) outs(%arg2 : tensor<2x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.minimumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x4x3xf32>
  return %0 : tensor<2x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x13x3xi8>, %b: tensor<3xi8>, %out: tensor<2x4x3xi32>) -> tensor<2x4x3xi32> {
  %r = linalg.pooling_nwc_max_unsigned {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xi8>, tensor<3xi8>) outs(%out : tensor<2x4x3xi32>) -> tensor<2x4x3xi32>
  return %r : tensor<2x4x3xi32>
}
func.func @generic(%arg0: tensor<2x13x3xi8>, %arg1: tensor<3xi8>, %arg2: tensor<2x4x3xi32>) -> tensor<2x4x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xi8>, tensor<3xi8>) outs(%arg2 : tensor<2x4x3xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: i8, %in_0: i8, %out: i32):
    %1 = arith.extui %in : i8 to i32
    %2 = arith.maxui %out, %1 : i32
    linalg.yield %2 : i32
  } -> tensor<2x4x3xi32>
  return %0 : tensor<2x4x3xi32>
}
// -----
func.func @named(%a: tensor<2x13x3xi8>, %b: tensor<3xi8>, %out: tensor<2x4x3xi32>) -> tensor<2x4x3xi32> {
  %r = linalg.pooling_nwc_min_unsigned {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x13x3xi8>, tensor<3xi8>) outs(%out : tensor<2x4x3xi32>) -> tensor<2x4x3xi32>
  return %r : tensor<2x4x3xi32>
}
func.func @generic(%arg0: tensor<2x13x3xi8>, %arg1: tensor<3xi8>, %arg2: tensor<2x4x3xi32>) -> tensor<2x4x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x13x3xi8>, tensor<3xi8>) outs(%arg2 : tensor<2x4x3xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1 * 2 + d3 * 3, d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: i8, %in_0: i8, %out: i32):
    %1 = arith.extui %in : i8 to i32
    %2 = arith.minui %out, %1 : i32
    linalg.yield %2 : i32
  } -> tensor<2x4x3xi32>
  return %0 : tensor<2x4x3xi32>
}
// -----
func.func @named(%a: tensor<2x3x13xf16>, %b: tensor<3xf16>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.pooling_ncw_sum {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x3x13xf16>, tensor<3xf16>) outs(%out : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x13xf16>, %arg1: tensor<3xf16>, %arg2: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x13xf16>, tensor<3xf16>) outs(%arg2 : tensor<2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x13xf16>, %b: tensor<3xf16>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.pooling_ncw_max {dilations = dense<[3]> : tensor<1xi64>, strides = dense<[2]> : tensor<1xi64>} ins(%a, %b : tensor<2x3x13xf16>, tensor<3xf16>) outs(%out : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x13xf16>, %arg1: tensor<3xf16>, %arg2: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x13xf16>, tensor<3xf16>) outs(%arg2 : tensor<2x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2 * 2 + d3 * 3)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.maximumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3xf16>, %out: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %r = linalg.pooling_nhwc_sum {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%out : tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32>
  return %r : tensor<2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x4x3xf32>
  return %0 : tensor<2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3xf16>, %out: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %r = linalg.pooling_nhwc_max {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%out : tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32>
  return %r : tensor<2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.maximumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x4x3xf32>
  return %0 : tensor<2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xf16>, %b: tensor<2x3xf16>, %out: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %r = linalg.pooling_nhwc_min {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%out : tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32>
  return %r : tensor<2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x8x13x3xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<2x3x4x3xf32>) -> tensor<2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.minimumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x4x3xf32>
  return %0 : tensor<2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<2x3xi8>, %out: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %r = linalg.pooling_nhwc_max_unsigned {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xi8>, tensor<2x3xi8>) outs(%out : tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32>
  return %r : tensor<2x3x4x3xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<2x3xi8>, %arg2: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xi8>, tensor<2x3xi8>) outs(%arg2 : tensor<2x3x4x3xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %out: i32):
    %1 = arith.extui %in : i8 to i32
    %2 = arith.maxui %out, %1 : i32
    linalg.yield %2 : i32
  } -> tensor<2x3x4x3xi32>
  return %0 : tensor<2x3x4x3xi32>
}
// -----
func.func @named(%a: tensor<2x8x13x3xi8>, %b: tensor<2x3xi8>, %out: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %r = linalg.pooling_nhwc_min_unsigned {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x8x13x3xi8>, tensor<2x3xi8>) outs(%out : tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32>
  return %r : tensor<2x3x4x3xi32>
}
func.func @generic(%arg0: tensor<2x8x13x3xi8>, %arg1: tensor<2x3xi8>, %arg2: tensor<2x3x4x3xi32>) -> tensor<2x3x4x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x8x13x3xi8>, tensor<2x3xi8>) outs(%arg2 : tensor<2x3x4x3xi32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 3 + d4, d2 * 2 + d5 * 3, d3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: i8, %in_0: i8, %out: i32):
    %1 = arith.extui %in : i8 to i32
    %2 = arith.minui %out, %1 : i32
    linalg.yield %2 : i32
  } -> tensor<2x3x4x3xi32>
  return %0 : tensor<2x3x4x3xi32>
}
// -----
func.func @named(%a: tensor<2x3x8x13xf16>, %b: tensor<2x3xf16>, %out: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %r = linalg.pooling_nchw_sum {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x3x8x13xf16>, tensor<2x3xf16>) outs(%out : tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32>
  return %r : tensor<2x3x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x8x13xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2 * 3 + d4, d3 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x8x13xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<2x3x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2 * 3 + d4, d3 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x3x4xf32>
  return %0 : tensor<2x3x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x8x13xf16>, %b: tensor<2x3xf16>, %out: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %r = linalg.pooling_nchw_max {dilations = dense<[1, 3]> : tensor<2xi64>, strides = dense<[3, 2]> : tensor<2xi64>} ins(%a, %b : tensor<2x3x8x13xf16>, tensor<2x3xf16>) outs(%out : tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32>
  return %r : tensor<2x3x3x4xf32>
}
func.func @generic(%arg0: tensor<2x3x8x13xf16>, %arg1: tensor<2x3xf16>, %arg2: tensor<2x3x3x4xf32>) -> tensor<2x3x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2 * 3 + d4, d3 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x3x8x13xf16>, tensor<2x3xf16>) outs(%arg2 : tensor<2x3x3x4xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2 * 3 + d4, d3 * 2 + d5 * 3)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.maximumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3x3x4xf32>
  return %0 : tensor<2x3x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3xf16>, %out: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %r = linalg.pooling_ndhwc_sum {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%out : tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32>
  return %r : tensor<2x2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3xf16>, %arg2: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%arg2 : tensor<2x2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x2x3x4x3xf32>
  return %0 : tensor<2x2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3xf16>, %out: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %r = linalg.pooling_ndhwc_max {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%out : tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32>
  return %r : tensor<2x2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3xf16>, %arg2: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%arg2 : tensor<2x2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.maximumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x2x3x4x3xf32>
  return %0 : tensor<2x2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x6x8x13x3xf16>, %b: tensor<3x2x3xf16>, %out: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %r = linalg.pooling_ndhwc_min {dilations = dense<[2, 1, 3]> : tensor<3xi64>, strides = dense<[1, 3, 2]> : tensor<3xi64>} ins(%a, %b : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%out : tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32>
  return %r : tensor<2x2x3x4x3xf32>
}
func.func @generic(%arg0: tensor<2x6x8x13x3xf16>, %arg1: tensor<3x2x3xf16>, %arg2: tensor<2x2x3x4x3xf32>) -> tensor<2x2x3x4x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<2x6x8x13x3xf16>, tensor<3x2x3xf16>) outs(%arg2 : tensor<2x2x3x4x3xf32>) attrs =  {linalg.memoized_indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5 * 2, d2 * 3 + d6, d3 * 2 + d7 * 3, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>, affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>]} {
  ^bb0(%in: f16, %in_0: f16, %out: f32):
    %1 = arith.extf %in : f16 to f32
    %2 = arith.minimumf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x2x3x4x3xf32>
  return %0 : tensor<2x2x3x4x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <exp> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.exp %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <log> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.log %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <abs> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.absf %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <ceil> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.ceil %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <floor> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.floor %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <negf> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = arith.negf %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <reciprocal> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %cst = arith.constant 1.000000e+00 : f32
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = arith.divf %cst, %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <round> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.round %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <sqrt> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.sqrt %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <rsqrt> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.rsqrt %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <square> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = arith.mulf %in, %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <tanh> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.tanh %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <erf> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.erf %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <sin> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.sin %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <cos> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.cos %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <tan> ins(%a : tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xf32>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.tan %in : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <add> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.addf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <add> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.addi %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi1>, %b: tensor<2x3xi1>, %out: tensor<2x3xi1>) -> tensor<2x3xi1> {
  %r = linalg.elementwise <add> ins(%a, %b : tensor<2x3xi1>, tensor<2x3xi1>) outs(%out : tensor<2x3xi1>) -> tensor<2x3xi1>
  return %r : tensor<2x3xi1>
}
func.func @generic(%arg0: tensor<2x3xi1>, %arg1: tensor<2x3xi1>, %arg2: tensor<2x3xi1>) -> tensor<2x3xi1> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi1>, tensor<2x3xi1>) outs(%arg2 : tensor<2x3xi1>) {
  ^bb0(%in: i1, %in_0: i1, %out: i1):
    %1 = arith.ori %in, %in_0 : i1
    linalg.yield %1 : i1
  } -> tensor<2x3xi1>
  return %0 : tensor<2x3xi1>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <sub> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.subf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <sub> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.subi %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <mul> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.mulf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <mul> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.muli %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi1>, %b: tensor<2x3xi1>, %out: tensor<2x3xi1>) -> tensor<2x3xi1> {
  %r = linalg.elementwise <mul> ins(%a, %b : tensor<2x3xi1>, tensor<2x3xi1>) outs(%out : tensor<2x3xi1>) -> tensor<2x3xi1>
  return %r : tensor<2x3xi1>
}
func.func @generic(%arg0: tensor<2x3xi1>, %arg1: tensor<2x3xi1>, %arg2: tensor<2x3xi1>) -> tensor<2x3xi1> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi1>, tensor<2x3xi1>) outs(%arg2 : tensor<2x3xi1>) {
  ^bb0(%in: i1, %in_0: i1, %out: i1):
    %1 = arith.andi %in, %in_0 : i1
    linalg.yield %1 : i1
  } -> tensor<2x3xi1>
  return %0 : tensor<2x3xi1>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <div> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.divf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <div> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.divsi %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <div_unsigned> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.divui %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <max_signed> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.maximumf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <max_signed> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.maxsi %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <min_signed> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.minimumf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <min_signed> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.minsi %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <max_unsigned> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.maxui %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi32>, %b: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <min_unsigned> ins(%a, %b : tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi32>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg2 : tensor<2x3xi32>) {
  ^bb0(%in: i32, %in_0: i32, %out: i32):
    %1 = arith.minui %in, %in_0 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <powf> ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = math.powf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi1>, %b: tensor<2x3xf32>, %c: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.elementwise <select> ins(%a, %b, %c : tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xi1>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>, %arg3: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1, %arg2 : tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg3 : tensor<2x3xf32>) {
  ^bb0(%in: i1, %in_0: f32, %in_1: f32, %out: f32):
    %1 = arith.select %in, %in_0, %in_1 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi1>, %b: tensor<2x3xi32>, %c: tensor<2x3xi32>, %out: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %r = linalg.elementwise <select> ins(%a, %b, %c : tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) outs(%out : tensor<2x3xi32>) -> tensor<2x3xi32>
  return %r : tensor<2x3xi32>
}
func.func @generic(%arg0: tensor<2x3xi1>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>, %arg3: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1, %arg2 : tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) outs(%arg3 : tensor<2x3xi32>) {
  ^bb0(%in: i1, %in_0: i32, %in_1: i32, %out: i32):
    %1 = arith.select %in, %in_0, %in_1 : i32
    linalg.yield %1 : i32
  } -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}
// -----
func.func @named(%a: tensor<2x3xi8>, %b: tensor<3x2xi8>, %out: tensor<2x2xi32>) -> tensor<2x2xi32> {
  %r = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<2x3xi8>, tensor<3x2xi8>) outs(%out : tensor<2x2xi32>) -> tensor<2x2xi32>
  return %r : tensor<2x2xi32>
}
func.func @generic(%arg0: tensor<2x3xi8>, %arg1: tensor<3x2xi8>, %arg2: tensor<2x2xi32>) -> tensor<2x2xi32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x3xi8>, tensor<3x2xi8>) outs(%arg2 : tensor<2x2xi32>) {
  ^bb0(%in: i8, %in_0: i8, %out: i32):
    %1 = arith.extui %in : i8 to i32
    %2 = arith.extui %in_0 : i8 to i32
    %3 = arith.muli %1, %2 : i32
    %4 = arith.addi %out, %3 : i32
    linalg.yield %4 : i32
  } -> tensor<2x2xi32>
  return %0 : tensor<2x2xi32>
}
// -----
func.func @named(%a: tensor<4x2xbf16>, %b: tensor<4xbf16>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (k)>, affine_map<(m, n, k) -> (m, n)>] ins(%a, %b : tensor<4x2xbf16>, tensor<4xbf16>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<4x2xbf16>, %arg1: tensor<4xbf16>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<4x2xbf16>, tensor<4xbf16>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: bf16, %in_0: bf16, %out: f32):
    %1 = arith.extf %in : bf16 to f32
    %2 = arith.extf %in_0 : bf16 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x4xi8>, %b: tensor<3x4xi8>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.contract indexing_maps = [affine_map<(k, n, m) -> (m, k)>, affine_map<(k, n, m) -> (n, k)>, affine_map<(k, n, m) -> (m, n)>] ins(%a, %b : tensor<2x4xi8>, tensor<3x4xi8>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x4xi8>, %arg1: tensor<3x4xi8>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d1, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>], iterator_types = ["reduction", "parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x4xi8>, tensor<3x4xi8>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: i8, %in_0: i8, %out: f32):
    %1 = arith.sitofp %in : i8 to f32
    %2 = arith.sitofp %in_0 : i8 to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.addf %out, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x4x2xf32>, %b: tensor<2x4x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.batch_reduce_matmul indexing_maps = [affine_map<(b, m, n, k) -> (b, k, m)>, affine_map<(b, m, n, k) -> (b, k, n)>, affine_map<(b, m, n, k) -> (m, n)>] ins(%a, %b : tensor<2x4x2xf32>, tensor<2x4x3xf32>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x4x2xf32>, %arg1: tensor<2x4x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d3, d1)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d1, d2)>], iterator_types = ["reduction", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<2x4x2xf32>, tensor<2x4x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.mulf %in, %in_0 : f32
    %2 = arith.addf %out, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3xi8>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.copy ins(%a : tensor<2x3xi8>) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xi8>, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<2x3xi8>) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: i8, %out: f32):
    %1 = arith.sitofp %in : i8 to f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: f32, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.fill ins(%a : f32) outs(%out : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: f32, %arg1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0 : f32) outs(%arg1 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
// -----
func.func @named(%a: tensor<2x3x4xf32>, %out: tensor<3x4x2xf32>) -> tensor<3x4x2xf32> {
  %r = linalg.transpose ins(%a : tensor<2x3x4xf32>) outs(%out : tensor<3x4x2xf32>) permutation = [1, 2, 0]
  return %r : tensor<3x4x2xf32>
}
func.func @generic(%arg0: tensor<2x3x4xf32>, %arg1: tensor<3x4x2xf32>) -> tensor<3x4x2xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0, d1)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<2x3x4xf32>) outs(%arg1 : tensor<3x4x2xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<3x4x2xf32>
  return %0 : tensor<3x4x2xf32>
}
// -----
func.func @named(%a: tensor<3xf32>, %out: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %r = linalg.broadcast ins(%a : tensor<3xf32>) outs(%out : tensor<2x3x4xf32>) dimensions = [0, 2]
  return %r : tensor<2x3x4xf32>
}
func.func @generic(%arg0: tensor<3xf32>, %arg1: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d1)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<3xf32>) outs(%arg1 : tensor<2x3x4xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<2x3x4xf32>
  return %0 : tensor<2x3x4xf32>
}
// -----
func.func @named(%a: tensor<2x3x4xf32>, %out: tensor<3xf32>) -> tensor<3xf32> {
  %r = linalg.reduce { arith.subf } ins(%a : tensor<2x3x4xf32>) outs(%out : tensor<3xf32>) dimensions = [0, 2]
  return %r : tensor<3xf32>
}
func.func @generic(%arg0: tensor<2x3x4xf32>, %arg1: tensor<3xf32>) -> tensor<3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d1)>], iterator_types = ["reduction", "parallel", "reduction"]} ins(%arg0 : tensor<2x3x4xf32>) outs(%arg1 : tensor<3xf32>) {
  ^bb0(%in: f32, %out: f32):
    %1 = arith.subf %out, %in : f32
    linalg.yield %1 : f32
  } -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
// -----
func.func @named(%a: tensor<2x3xf32>, %b: tensor<2x3xf32>, %out: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = linalg.map { arith.subf } ins(%a, %b : tensor<2x3xf32>, tensor<2x3xf32>) outs(%out : tensor<2x3xf32>)
  return %r : tensor<2x3xf32>
}
func.func @generic(%arg0: tensor<2x3xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<2x3xf32>, tensor<2x3xf32>) outs(%arg2 : tensor<2x3xf32>) {
  ^bb0(%in: f32, %in_0: f32, %out: f32):
    %1 = arith.subf %in, %in_0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
