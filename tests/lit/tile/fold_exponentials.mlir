// RUN: warploom-opt %s --split-input-file -p 'tile-fold-exponentials' | filecheck %s

// The mask and the maximum use the unscaled matmul result, and one multiply-add feeds exp2.
// CHECK-LABEL: @constant_scale
// CHECK:         [[T:%.*]] = tile.elementwise select %seen, %raw, %hidden
// CHECK:         tile.reduce max [[T]]
// CHECK:         [[E:%.*]] = tile.elementwise fma [[T]],
// CHECK-NEXT:    %p = tile.elementwise exp2_ftz [[E]]
func.func @constant_scale(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant -1.0e38 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %scale = arith.constant 0.125 : f32
  %q = tile.assume %q_any unit 1 align 16 : !tile.view<?x?xbf16>
  %k = tile.assume %k_any unit 1 align 16 : !tile.view<?x?xbf16>
  %v = tile.assume %v_any unit 1 align 16 : !tile.view<?x?xbf16>
  %out = tile.assume %out_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i) to (%length) step (%c128) {
    %rows = tile.load %q[%i, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %low = tile.splat %lowest : !tile.reg<128x1xf32>
    %zeros = tile.splat %zero : !tile.reg<128x64xf32>
    %last, %o = scf.for %j = %c0 to %length step %c64 iter_args(%top = %low, %acc = %zeros) -> (!tile.reg<128x1xf32>, !tile.reg<128x64xf32>) {
      %keys = tile.load %k[%j, %c0] axes [1, 0] : !tile.reg<64x64xbf16>
      %raw = tile.matmul %rows, %keys : !tile.reg<128x64xf32>
      %scaled = tile.elementwise mul %raw, %scale : !tile.reg<128x64xf32>
      %down = tile.iota 0 : !tile.reg<128x64xi32>
      %across = tile.iota 1 : !tile.reg<128x64xi32>
      %first_query = tile.convert %i : i32
      %first_key = tile.convert %j : i32
      %query = tile.elementwise add %down, %first_query : !tile.reg<128x64xi32>
      %key = tile.elementwise add %across, %first_key : !tile.reg<128x64xi32>
      %seen = tile.elementwise le %key, %query : !tile.reg<128x64xi1>
      %s = tile.elementwise select %seen, %scaled, %hidden : !tile.reg<128x64xf32>
      %peak = tile.reduce max %s axis 1 : !tile.reg<128x1xf32>
      %new = tile.elementwise max %top, %peak : !tile.reg<128x1xf32>
      %wide = tile.broadcast %new : !tile.reg<128x64xf32>
      %shifted = tile.elementwise sub %s, %wide : !tile.reg<128x64xf32>
      %p = tile.elementwise exp %shifted : !tile.reg<128x64xf32>
      %drop = tile.elementwise sub %top, %new : !tile.reg<128x1xf32>
      %decay = tile.elementwise exp %drop : !tile.reg<128x1xf32>
      %decays = tile.broadcast %decay : !tile.reg<128x64xf32>
      %old = tile.elementwise mul %acc, %decays : !tile.reg<128x64xf32>
      %weights = tile.convert %p : !tile.reg<128x64xbf16>
      %values = tile.load %v[%j, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
      %next = tile.matmul %weights, %values plus %old : !tile.reg<128x64xf32>
      scf.yield %new, %next : !tile.reg<128x1xf32>, !tile.reg<128x64xf32>
    }
    tile.store %o, %out[%i, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A scale that may be negative cannot move past a maximum.
// CHECK-LABEL: @unknown_sign
// CHECK:         [[E:%.*]] = tile.elementwise mul %shifted,
// CHECK-NEXT:    %p = tile.elementwise exp2_ftz [[E]]
func.func @unknown_sign(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index, %any_scale: f32) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant -1.0e38 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %q = tile.assume %q_any unit 1 align 16 : !tile.view<?x?xbf16>
  %k = tile.assume %k_any unit 1 align 16 : !tile.view<?x?xbf16>
  %v = tile.assume %v_any unit 1 align 16 : !tile.view<?x?xbf16>
  %out = tile.assume %out_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i) to (%length) step (%c128) {
    %rows = tile.load %q[%i, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %low = tile.splat %lowest : !tile.reg<128x1xf32>
    %zeros = tile.splat %zero : !tile.reg<128x64xf32>
    %last, %o = scf.for %j = %c0 to %length step %c64 iter_args(%top = %low, %acc = %zeros) -> (!tile.reg<128x1xf32>, !tile.reg<128x64xf32>) {
      %keys = tile.load %k[%j, %c0] axes [1, 0] : !tile.reg<64x64xbf16>
      %raw = tile.matmul %rows, %keys : !tile.reg<128x64xf32>
      %scaled = tile.elementwise mul %raw, %any_scale : !tile.reg<128x64xf32>
      %down = tile.iota 0 : !tile.reg<128x64xi32>
      %across = tile.iota 1 : !tile.reg<128x64xi32>
      %first_query = tile.convert %i : i32
      %first_key = tile.convert %j : i32
      %query = tile.elementwise add %down, %first_query : !tile.reg<128x64xi32>
      %key = tile.elementwise add %across, %first_key : !tile.reg<128x64xi32>
      %seen = tile.elementwise le %key, %query : !tile.reg<128x64xi1>
      %s = tile.elementwise select %seen, %scaled, %hidden : !tile.reg<128x64xf32>
      %peak = tile.reduce max %s axis 1 : !tile.reg<128x1xf32>
      %new = tile.elementwise max %top, %peak : !tile.reg<128x1xf32>
      %wide = tile.broadcast %new : !tile.reg<128x64xf32>
      %shifted = tile.elementwise sub %s, %wide : !tile.reg<128x64xf32>
      %p = tile.elementwise exp %shifted : !tile.reg<128x64xf32>
      %drop = tile.elementwise sub %top, %new : !tile.reg<128x1xf32>
      %decay = tile.elementwise exp %drop : !tile.reg<128x1xf32>
      %decays = tile.broadcast %decay : !tile.reg<128x64xf32>
      %old = tile.elementwise mul %acc, %decays : !tile.reg<128x64xf32>
      %weights = tile.convert %p : !tile.reg<128x64xbf16>
      %values = tile.load %v[%j, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
      %next = tile.matmul %weights, %values plus %old : !tile.reg<128x64xf32>
      scf.yield %new, %next : !tile.reg<128x1xf32>, !tile.reg<128x64xf32>
    }
    tile.store %o, %out[%i, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Weights that are recomputed from a stored log-sum-exp, and only feed a matmul, may be flushed.
// CHECK-LABEL: @recomputed
// CHECK:         tile.elementwise exp2_ftz
func.func @recomputed(%x: !tile.view<?x?xbf16>, %sums: !tile.view<?x?xf32>, %out: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  tile.grid "k" (%i) to (%length) step (%c64) {
    %a = tile.load %x[%i, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %row = tile.load %sums[%c0, %i] axes [0, 1] : !tile.reg<1x64xf32>
    %s = tile.matmul %a, %a : !tile.reg<64x64xf32>
    %shift = tile.broadcast %row : !tile.reg<64x64xf32>
    %shifted = tile.elementwise sub %s, %shift : !tile.reg<64x64xf32>
    %p = tile.elementwise exp %shifted : !tile.reg<64x64xf32>
    %weights = tile.convert %p : !tile.reg<64x64xbf16>
    %o = tile.matmul %weights, %a : !tile.reg<64x64xf32>
    tile.store %o, %out[%i, %c0] axes [0, 1]
  }
  func.return
}

// -----

// They keep their subnormals if they are stored.
// CHECK-LABEL: @recomputed_and_stored
// CHECK:         tile.elementwise exp %
func.func @recomputed_and_stored(%x: !tile.view<?x?xbf16>, %sums: !tile.view<?x?xf32>, %out: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  tile.grid "k" (%i) to (%length) step (%c64) {
    %a = tile.load %x[%i, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %row = tile.load %sums[%c0, %i] axes [0, 1] : !tile.reg<1x64xf32>
    %s = tile.matmul %a, %a : !tile.reg<64x64xf32>
    %shift = tile.broadcast %row : !tile.reg<64x64xf32>
    %shifted = tile.elementwise sub %s, %shift : !tile.reg<64x64xf32>
    %p = tile.elementwise exp %shifted : !tile.reg<64x64xf32>
    tile.store %p, %out[%i, %c0] axes [0, 1]
  }
  func.return
}
