// RUN: warploom-opt %s --split-input-file -p async-merge-formats | filecheck %s

// Kernels that differ only in an operand's format become one.
// CHECK-LABEL: @formats
// CHECK-NOT:     scf.if
// CHECK:         mma.tcgen05 {{.*}} e5m2
// CHECK-NOT:     host.launch
builtin.module attributes {warploom.arch = "sm_100a"} {
func.func @formats(%wide: i1) {
  %c1 = arith.constant 1 : index
  %slot = arith.constant 0 : i32
  scf.if %wide {
    host.launch "k" blocks %c1 warps 4 {
      %a = tile.alloc "a" : !tile.shared<64x32xf8E5M2, panels 32 along 1>
      %b = tile.alloc "b" : !tile.shared<32x16xf8E4M3FN, panels 32 along 0>
      %sum = mma.alloc "sum" : !mma.tensor<64x16xf32>
      mma.tcgen05 %a, %b into %sum[%slot]
    }
  } else {
    host.launch "k" blocks %c1 warps 4 {
      %a = tile.alloc "a" : !tile.shared<64x32xf8E4M3FN, panels 32 along 1>
      %b = tile.alloc "b" : !tile.shared<32x16xf8E4M3FN, panels 32 along 0>
      %sum = mma.alloc "sum" : !mma.tensor<64x16xf32>
      mma.tcgen05 %a, %b into %sum[%slot]
    }
  }
  func.return
}
}

// -----

// Any other difference keeps them apart.
// CHECK-LABEL: @warps
// CHECK:         scf.if
// CHECK-NOT:     e5m2
builtin.module attributes {warploom.arch = "sm_100a"} {
func.func @warps(%wide: i1) {
  %c1 = arith.constant 1 : index
  %slot = arith.constant 0 : i32
  scf.if %wide {
    host.launch "k" blocks %c1 warps 4 {
      %a = tile.alloc "a" : !tile.shared<64x32xf8E5M2, panels 32 along 1>
      %b = tile.alloc "b" : !tile.shared<32x16xf8E4M3FN, panels 32 along 0>
      %sum = mma.alloc "sum" : !mma.tensor<64x16xf32>
      mma.tcgen05 %a, %b into %sum[%slot]
    }
  } else {
    host.launch "k" blocks %c1 warps 8 {
      %a = tile.alloc "a" : !tile.shared<64x32xf8E4M3FN, panels 32 along 1>
      %b = tile.alloc "b" : !tile.shared<32x16xf8E4M3FN, panels 32 along 0>
      %sum = mma.alloc "sum" : !mma.tensor<64x16xf32>
      mma.tcgen05 %a, %b into %sum[%slot]
    }
  }
  func.return
}
}
