// RUN: warploom-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A syntax error quotes its line.
// CHECK: refusals.mlir:8:{{[0-9]+}}: Expected ','
// CHECK-NEXT: %y = arith.addf %x %x : f32
// CHECK-NEXT: ^
func.func @f(%x: f32) {
  %y = arith.addf %x %x : f32
  return
}

// -----

// CHECK: refusals.mlir:16:{{[0-9]+}}: unknown or unsupported op arith.addff; did you mean arith.addf?
func.func @f(%x: f32) {
  %y = arith.addff %x, %x : f32
  return
}

// -----

// CHECK: refusals.mlir:24:{{[0-9]+}}: unsupported op mhlo.abs: lower it first
func.func @f(%x: tensor<4xf32>) {
  %y = "mhlo.abs"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: refusals.mlir:32:{{[0-9]+}}: %nowhere is never defined
func.func @f(%x: f32) {
  %y = arith.addf %x, %nowhere : f32
  return
}

// -----

// CHECK: refusals.mlir:40:{{[0-9]+}}: arith.addf uses %z before its definition
func.func @f(%x: f32) {
  %y = arith.addf %x, %z : f32
  %z = arith.negf %x : f32
  return
}

// -----

// CHECK: refusals.mlir:49:{{[0-9]+}}: linalg.matmul: mismatched shapes: axis 0 of operand 1 (tensor<2x3xf32>) has extent 2, but another operand gives its loop 3
func.func @f(%a: tensor<2x3xf32>, %c: tensor<2x3xf32>) {
  %r = linalg.matmul ins(%a, %a : tensor<2x3xf32>, tensor<2x3xf32>) outs(%c : tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

// CHECK: refusals.mlir:57:{{[0-9]+}}: linalg.matmul: operand 0 is tensor<2xf32>, but must have rank 2
func.func @f(%a: tensor<2xf32>) {
  %r = linalg.matmul ins(%a, %a : tensor<2xf32>, tensor<2xf32>) outs(%a : tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

// CHECK: refusals.mlir:65:{{[0-9]+}}: {{.*}} has extent 4, but is indexed from 0 to 4
func.func @f(%x: tensor<4xf32>, %w: tensor<2xf32>) {
  %r = linalg.conv_1d ins(%x, %w : tensor<4xf32>, tensor<2xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// CHECK: refusals.mlir:73:{{[0-9]+}}: no single op converts f16 to bf16
func.func @f(%x: tensor<4xf16>, %y: tensor<4xbf16>) {
  %r = linalg.copy ins(%x : tensor<4xf16>) outs(%y : tensor<4xbf16>) -> tensor<4xbf16>
  return
}

// -----

// CHECK: refusals.mlir:81:{{[0-9]+}}: linalg.copy: mixes tensors and memrefs
func.func @f(%x: tensor<4xf32>, %y: memref<4xf32>) {
  linalg.copy ins(%x : tensor<4xf32>) outs(%y : memref<4xf32>)
  return
}

// -----

// CHECK: refusals.mlir:89:{{[0-9]+}}: linalg.transpose: [0, 0] is not a permutation
func.func @f(%x: tensor<2x2xf32>) {
  %r = linalg.transpose ins(%x : tensor<2x2xf32>) outs(%x : tensor<2x2xf32>) permutation = [0, 0]
  return
}

// -----

// CHECK: refusals.mlir:97:{{[0-9]+}}: tensor.extract_slice: the slice runs from 2 to 4
func.func @f(%x: tensor<4xf32>) {
  %r = tensor.extract_slice %x[2] [2] [2] : tensor<4xf32> to tensor<2xf32>
  return
}

// -----

// CHECK: refusals.mlir:105:{{[0-9]+}}: tensor.collapse_shape: mismatched shapes
func.func @f(%x: tensor<2x3xf32>) {
  %r = tensor.collapse_shape %x [[0, 1]] : tensor<2x3xf32> into tensor<5xf32>
  return
}

// -----

// CHECK: refusals.mlir:113:{{[0-9]+}}: tensor.empty: has 0 sizes
func.func @f() {
  %r = tensor.empty() : tensor<?xf32>
  return
}

// -----

// CHECK: refusals.mlir:121:{{[0-9]+}}: arith.truncf: only the rounding mode to_nearest_even
func.func @f(%x: f32) {
  %r = arith.truncf %x downward : f32 to f16
  return
}

// -----

// CHECK: refusals.mlir:129:{{[0-9]+}}: 300 is not a value of i8
func.func @f() {
  %r = arith.constant dense<300> : tensor<2xi8>
  return
}

// -----

// CHECK: refusals.mlir:137:{{[0-9]+}}: arith.constant: the file has no bytes for dense_resource<__elided__>
func.func @f() {
  %r = arith.constant dense_resource<__elided__> : tensor<2xf32>
  return
}

// -----

// CHECK: @f calls @f, but recursion is not supported
func.func @f() {
  call @f() : () -> ()
  return
}

// -----

// CHECK: func.func has several blocks, but branches are not supported
func.func @f() {
  cf.br ^next
^next:
  return
}

// -----

// The fault is the function's, though its terminator's verifier meets it first.
// CHECK: func.func: {{.*}}function_type
"func.func"() <{sym_name = "f"}> ({
  "func.return"() : () -> ()
}) : () -> ()

// -----

// CHECK: complex numbers are not supported; keep the real and imaginary parts in two real tensors
func.func @complex_constant() {
  %r = arith.constant dense<(1.0, 2.0)> : tensor<2xcomplex<f32>>
  return
}

// -----

// CHECK: the torch dialect is not supported; export with torch-mlir's output_type="linalg-on-tensors"
func.func private @torch(!torch.vtensor<[2], f32>)

// -----

// CHECK: the FNUZ floats are not supported, {{.*}}; convert to f8E4M3FN or f8E5M2
func.func private @fnuz(tensor<2xf8E4M3FNUZ>)

// -----

// CHECK: FFTs are not supported; compute this one outside the program
func.func @fft(%x: tensor<2xf32>, %stage: index) {
  %r:2 = iree_linalg_ext.fft ins(%stage : index) outs(%x, %x : tensor<2xf32>, tensor<2xf32>) : tensor<2xf32>, tensor<2xf32>
  return
}

// -----

// An unknown attribute means nothing on an op, but in a type it would change the arguments.
// CHECK: the encoding #sparse_tensor.encoding is not supported; use plain, dense tensors
func.func private @sparse(tensor<2xf32, #sparse_tensor.encoding<{map = (i) -> (i : compressed)}>>)

// -----

// CHECK: `*` by a dimension is not affine; pass it as a symbol
#square = affine_map<(i, j) -> (i * j)>

// -----

// CHECK: linalg.pack: mismatched shapes: tensor<2x2xi32> cannot be the packed form of tensor<5xi32>
func.func @too_few_tiles(%x: tensor<5xi32>, %e: tensor<2x2xi32>) {
  %p = linalg.pack %x inner_dims_pos = [0] inner_tiles = [2] into %e : tensor<5xi32> -> tensor<2x2xi32>
  return
}
