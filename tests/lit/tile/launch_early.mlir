// RUN: warploom-opt %s --split-input-file -p tile-launch-early | filecheck %s

// Only the kernel that streams an argument starts early. A temporary may still be being written.
// CHECK:      tile.grid "copy" {{.*}}) launches_next {
// CHECK:      tile.grid "weights" {{.*}}) {
// CHECK-NEXT:   tile.load %w
// CHECK-NEXT:   tile.await_previous
// CHECK:      tile.grid "temporary" {{.*}}) {
// CHECK-NOT:    tile.await_previous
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

// -----

// A small kernel passes the early start on to the kernel after it. A large one does not.
// CHECK-LABEL: @passed_on
// CHECK:      tile.grid "first" {{.*}}) {
// CHECK:      tile.grid "large" {{.*}}) launches_next {
// CHECK:      tile.grid "small" {{.*}}) {
// CHECK-NEXT:   tile.launch_next
// CHECK-NEXT:   tile.await_previous
// CHECK:      tile.grid "weights"
func.func @passed_on(%w: !tile.view<4096x1024xf32>, %y: !tile.view<4096x1xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4096 = arith.constant 4096 : index
  %zeros = arith.constant 0.0 : f32
  tile.grid "first" (%i) to (%c2) step (%c2) {
    tile.store %zeros, %y[%i, %c0] axes []
  }
  tile.grid "large" (%i) to (%c4096) step (%c2) {
    tile.store %zeros, %y[%i, %c0] axes []
  }
  tile.grid "small" (%i) to (%c2) step (%c2) {
    tile.store %zeros, %y[%i, %c0] axes []
  }
  tile.grid "weights" (%i) to (%c4096) step (%c2) {
    %rows = tile.load %w[%i, %c0] axes [0, 1] : !tile.reg<2x1024xf32>
    %sums = tile.reduce add %rows axis 1 : !tile.reg<2x1xf32>
    tile.store %sums, %y[%i, %c0] axes [0, 1]
  }
  func.return
}

// -----

// An argument that some kernel writes is loaded only after the wait.
// CHECK-LABEL: @written
// CHECK:      tile.grid "weights"
// CHECK-NEXT:   tile.await_previous
// CHECK-NEXT:   tile.load %w
func.func @written(%w: !tile.view<4096x1024xf32>, %y: !tile.view<4096x1xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "update" (%i) to (%c2) step (%c2) {
    tile.store %zero, %w[%i, %c0] axes []
  }
  tile.grid "weights" (%i) to (%c4096) step (%c2) {
    %rows = tile.load %w[%i, %c0] axes [0, 1] : !tile.reg<2x1024xf32>
    %sums = tile.reduce add %rows axis 1 : !tile.reg<2x1xf32>
    tile.store %sums, %y[%i, %c0] axes [0, 1]
  }
  func.return
}
