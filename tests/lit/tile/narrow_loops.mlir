// RUN: warploom-opt %s --split-input-file -p 'tile-narrow-loops' | filecheck %s

// Tiles above the diagonal change neither the maximum nor the sum, so the loop stops before them.
// CHECK-LABEL: @causal
// CHECK:         [[STOP:%.*]] = arith.minsi %length,
// CHECK-NEXT:    scf.for %j = %c0 to [[STOP]]
func.func @causal(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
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

// If the maximum starts at -inf, a fully masked tile gives NaN. That is a change, so nothing is skipped.
// CHECK-LABEL: @starts_at_infinity
// CHECK:         scf.for %j = %c0 to %length
func.func @starts_at_infinity(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %scale = arith.constant 0.125 : f32
  %q = tile.assume %q_any unit 1 align 16 : !tile.view<?x?xbf16>
  %k = tile.assume %k_any unit 1 align 16 : !tile.view<?x?xbf16>
  %v = tile.assume %v_any unit 1 align 16 : !tile.view<?x?xbf16>
  %out = tile.assume %out_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i) to (%length) step (%c128) {
    %rows = tile.load %q[%i, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %low = tile.splat %hidden : !tile.reg<128x1xf32>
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

// Adding a hidden tile to memory changes nothing.
// CHECK-LABEL: @adds_zeros
// CHECK:         [[STOP:%.*]] = arith.minsi %length,
// CHECK-NEXT:    scf.for %j = %c0 to [[STOP]]
func.func @adds_zeros(%x: !tile.view<?x?xf32>, %out: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "k" (%i) to (%length) step (%c64) {
    scf.for %j = %c0 to %length step %c64 {
      %values = tile.load %x[%i, %j] axes [0, 1] : !tile.reg<64x64xf32>
      %across = tile.iota 1 : !tile.reg<64x64xi32>
      %row = tile.convert %i : i32
      %first = tile.convert %j : i32
      %column = tile.elementwise add %across, %first : !tile.reg<64x64xi32>
      %seen = tile.elementwise le %column, %row : !tile.reg<64x64xi1>
      %kept = tile.elementwise select %seen, %values, %zero : !tile.reg<64x64xf32>
      tile.store %kept, %out[%c0, %j] axes [0, 1] combine add
    }
  }
  func.return
}

// -----

// A maximum with zero may change memory.
// CHECK-LABEL: @raises_to_zero
// CHECK:         scf.for %j = %c0 to %length
func.func @raises_to_zero(%x: !tile.view<?x?xf32>, %out: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "k" (%i) to (%length) step (%c64) {
    scf.for %j = %c0 to %length step %c64 {
      %values = tile.load %x[%i, %j] axes [0, 1] : !tile.reg<64x64xf32>
      %across = tile.iota 1 : !tile.reg<64x64xi32>
      %row = tile.convert %i : i32
      %first = tile.convert %j : i32
      %column = tile.elementwise add %across, %first : !tile.reg<64x64xi32>
      %seen = tile.elementwise le %column, %row : !tile.reg<64x64xi1>
      %kept = tile.elementwise select %seen, %values, %zero : !tile.reg<64x64xf32>
      tile.store %kept, %out[%c0, %j] axes [0, 1] combine max
    }
  }
  func.return
}
