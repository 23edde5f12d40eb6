// RUN: warploom-opt %s --split-input-file | filecheck %s

// A hexadecimal element of a float constant is its bits.
// CHECK-LABEL: @infinities
// CHECK-NEXT:    dense<0xff800000> : tensor<4xf32>
// CHECK-NEXT:    dense<[0x7c00, 1.000000e+00]> : tensor<2xf16>
func.func @infinities() {
  %a = arith.constant dense<0xFF800000> : tensor<4xf32>
  %b = arith.constant dense<[0x7C00, 1.0]> : tensor<2xf16>
  return
}

// -----

// Zeros of two signs are not a splat, and booleans may be packed or a byte each.
// CHECK-LABEL: @bytes
// CHECK-NEXT:    dense<[0.000000e+00, -0.000000e+00]>
// CHECK-NEXT:    dense<[true, false, true]>
// CHECK-NEXT:    dense<[true, false, true]>
// CHECK-NEXT:    dense<> : tensor<0x2xi8>
func.func @bytes() {
  %a = arith.constant dense<[0.0, -0.0]> : tensor<2xf32>
  %b = arith.constant dense<"0x05"> : tensor<3xi1>
  %c = arith.constant dense<"0x010001"> : tensor<3xi1>
  %d = arith.constant dense<> : tensor<0x2xi8>
  return
}

// -----

// A huge splat is never stored in full.
// CHECK-LABEL: @huge
// CHECK-NEXT:    %[[ONE:.*]] = arith.constant 1.000000e+00 : f32
// CHECK-NEXT:    tensor.splat %[[ONE]] : tensor<1000000x1000000xf32>
func.func @huge() -> tensor<1000000x1000000xf32> {
  %a = arith.constant dense<1.0> : tensor<1000000x1000000xf32>
  return %a : tensor<1000000x1000000xf32>
}

// -----

// A resource becomes a plain constant, without its alignment.
// CHECK-LABEL: @resource
// CHECK-NEXT:    dense<[1, 2]> : tensor<2xi16>
func.func @resource() {
  %a = arith.constant dense_resource<weights> : tensor<2xi16>
  return
}
{-# dialect_resources: { builtin: { weights: "0x0200000001000200" } } #-}
