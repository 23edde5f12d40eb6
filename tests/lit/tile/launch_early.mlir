// RUN: warploom-opt %s -p tile-launch-early | filecheck %s

// Only the kernel that streams an argument starts early. A temporary was just written, and is in L2 already.
// CHECK-LABEL: tile.grid "copy"
// CHECK-NEXT:    tile.launch_next
// CHECK-LABEL: tile.grid "weights"
// CHECK-NEXT:    tile.prefetch %w[%{{.*}}, %c0] axes [0, 1] extents [2, 1024]
// CHECK-NOT:     tile.launch_next
// CHECK-LABEL: tile.grid "temporary"
// CHECK-NOT:     tile.prefetch
func.func @chain(%w: !tile.view<4096x1024xf32>, %y: !tile.view<4096x1xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4096 = arith.constant 4096 : index
  %t = host.alloc () : !tile.view<4096x1024xf32>
  tile.grid "copy" (%i) to (%c4096) step (%c2) {
    %rows = tile.load %w[%i, %c0] axes [0, 1] : !tile.reg<2x1024xf32>
    tile.store %rows, %t[%i, %c0] axes [0, 1]
  }
  tile.grid "weights" (%i) to (%c4096) step (%c2) {
    %rows = tile.load %w[%i, %c0] axes [0, 1] : !tile.reg<2x1024xf32>
    %sums = tile.reduce add %rows axis 1 : !tile.reg<2x1xf32>
    tile.store %sums, %y[%i, %c0] axes [0, 1]
  }
  tile.grid "temporary" (%i) to (%c4096) step (%c2) {
    %rows = tile.load %t[%i, %c0] axes [0, 1] : !tile.reg<2x1024xf32>
    %sums = tile.reduce add %rows axis 1 : !tile.reg<2x1xf32>
    tile.store %sums, %y[%i, %c0] axes [0, 1]
  }
  func.return
}
