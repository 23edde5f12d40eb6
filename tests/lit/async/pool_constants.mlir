// RUN: warploom-opt %s --split-input-file -p 'async-pool-constants' | filecheck %s

// One constant is kept for each value and type.
// CHECK-LABEL: @pooled
// CHECK-NEXT:    %c1 = arith.constant 1 : index
// CHECK-NEXT:    %c1_i32 = arith.constant 1 : i32
// CHECK-NEXT:    host.launch
// CHECK-NEXT:    tile.print "{} {}" (%c1, %c1_i32)
func.func @pooled() {
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %again = arith.constant 1 : index
    %narrow = arith.constant 1 : i32
    tile.print "{} {}" (%again, %narrow)
  }
  func.return
}
