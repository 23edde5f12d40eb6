// RUN: warploom-opt %s -p graph-inline --split-input-file --verify-diagnostics | filecheck %s

// Calls are replaced at any depth, and only the entry is left.
// CHECK-NOT:   @twice
// CHECK-LABEL: @nested(
// CHECK-NEXT:    %[[TWO:.*]] = arith.addf %x, %x
// CHECK-NEXT:    %[[FOUR:.*]] = arith.addf %[[TWO]], %[[TWO]]
// CHECK-NEXT:    func.return %[[FOUR]]
func.func private @twice(%x: f32) -> f32 {
  %0 = arith.addf %x, %x : f32
  return %0 : f32
}
func.func private @four_times(%x: f32) -> f32 {
  %0 = call @twice(%x) : (f32) -> f32
  %1 = call @twice(%0) : (f32) -> f32
  return %1 : f32
}
func.func @nested(%x: f32) -> f32 {
  %0 = call @four_times(%x) : (f32) -> f32
  return %0 : f32
}

// -----

// CHECK: inline.mlir:28:{{.*}} @elsewhere has no body to compile
func.func private @elsewhere(f32) -> f32
func.func @external(%x: f32) -> f32 {
  %0 = call @elsewhere(%x) : (f32) -> f32
  return %0 : f32
}
