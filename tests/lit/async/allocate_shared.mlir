// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'async-allocate-shared' | filecheck %s

// The compiler's buffers share memory when their live ranges do not overlap. The author's buffers never do.
// CHECK-LABEL: @reuse
// CHECK:         shared 32768
// CHECK:         "own" offset 0
// CHECK:         "first" offset 16384
// CHECK:         "second" offset 16384
func.func @reuse(%x: !tile.view<?x?xf32>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %own = tile.alloc "own" : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %own
    tile.flush %own into %y[%c0, %c0] axes [0, 1]
    %first = tile.alloc "first" managed : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %first
    tile.flush %first into %y[%c0, %c0] axes [0, 1]
    %second = tile.alloc "second" managed : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %second
    tile.flush %second into %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Buffers that do not fit in shared memory are refused.
// CHECK:         allocate_shared.mlir:{{.*}}: the kernel needs 245760 bytes of shared memory
func.func @too_much() {
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %a = tile.alloc "a" slots 15 : !tile.shared<64x64xf32>
  }
  func.return
}
