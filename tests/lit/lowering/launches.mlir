// RUN: warploom-opt %s -p async-to-ptx | filecheck %s

// A launch passes only what its kernel reads: no constant, no fixed extent, no unit stride.
// Two launches that lower alike share a kernel, and one that differs gets its own name.
// CHECK-LABEL: func.func @plan
// CHECK:         %[[PITCH:.*]] = tile.stride %x, 0
// CHECK-NEXT:    ptx.launch @fill_kernel blocks %c1 (%[[PITCH]], %dense, %value :
// CHECK:         ptx.launch @fill_kernel blocks %c1 ({{.*}}, %other :
// CHECK:         ptx.launch @fill_kernel_1 blocks %c1 (%dense :
// CHECK:       ptx.kernel @fill_kernel parameters [8, 8, 4] threads 32 cluster 1 shared 0 {
// CHECK:       ptx.kernel @fill_kernel_1 parameters [8]
// CHECK-NOT:   ptx.kernel
func.func @plan(%x: !tile.view<4x8xf32>, %value: f32, %other: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.constant 0.5 : f32
  %dense = tile.assume %x unit 1 align 16 : !tile.view<4x8xf32>
  host.launch "fill" blocks %c1 warps 1 {
    %tile = arith.negf %value : f32
    tile.store %tile, %dense[%c1, %c0] axes []
  }
  host.launch "fill" blocks %c1 warps 1 {
    %tile = arith.negf %other : f32
    tile.store %tile, %dense[%c1, %c0] axes []
  }
  host.launch "fill" blocks %c1 warps 1 {
    tile.store %half, %dense[%c0, %c0] axes []
  }
  func.return
}
