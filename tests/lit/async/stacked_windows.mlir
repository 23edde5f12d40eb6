// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-simplify,tile-persist,tile-stage-operands,tile-assign-layouts,async-stage-stores' | filecheck %s

// A window of more than two axes is loaded and stored as the matrix that it is reshaped to or from. The store
// in the other arm of the branch does not stop the first store from using TMA.
// CHECK-LABEL: @pixels
// CHECK:         tensor_map {{.*}} : !async_copy.map<1x2x8x64xbf16>
// CHECK:         tile.fetch {{.*}} axes [0, 1, 2, 3] rows [2, 8, 8] into
// CHECK-NOT:     tile.reshape
// CHECK:         async_copy.store {{.*}} banded rows [2, 8, 8]
// CHECK:         } else {
// CHECK:         tile.flush {{.*}} axes [0, 1, 2, 3] rows [2, 8, 8]
func.func @pixels(%x_any: !tile.view<?x?x?x?xbf16>, %w_any: !tile.view<?x?xbf16>, %y_any: !tile.view<?x?x?x?xbf16>, %images: index, %shift: index, %plain: i1) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %x = tile.assume %x_any unit 3 align 16 : !tile.view<?x?x?x?xbf16>
  %w = tile.assume %w_any unit 1 align 16 : !tile.view<?x?xbf16>
  %y = tile.assume %y_any unit 3 align 16 : !tile.view<?x?x?x?xbf16>
  tile.grid "k" (%n) to (%images) step (%c2) {
    %window = tile.load %x[%n, %shift, %shift, %c0] axes [0, 1, 2, 3] : !tile.reg<2x8x8x64xbf16>
    %left = tile.reshape %window : !tile.reg<128x64xbf16>
    %right = tile.load %w[%c0, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %sum = tile.matmul %left, %right : !tile.reg<128x64xf32>
    %shaped = tile.reshape %sum : !tile.reg<2x8x8x64xf32>
    %out = tile.convert %shaped : !tile.reg<2x8x8x64xbf16>
    scf.if %plain {
      tile.store %out, %y[%n, %c0, %c0, %c0] axes [0, 1, 2, 3]
    } else {
      tile.store %out, %y[%n, %shift, %c0, %c0] axes [0, 1, 2, 3]
    }
  }
  return
}

// -----

// CHECK: needs `rows` that multiply to those of a matrix
func.func @too_few(%x: !tile.view<?x?x?xbf16>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %shared = tile.alloc "x" : !tile.shared<128x64xbf16, panels 128 along 1>
    tile.fetch %x[%c0, %c0, %c0] axes [0, 1, 2] rows [8, 8] into %shared
  }
  return
}
