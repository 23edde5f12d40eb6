// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-persist' | filecheck %s

// Pairs of blocks loop over the work tiles. The last pair may have a spare block, which skips its store.
// CHECK-LABEL: @product
// CHECK:         host.processors
// CHECK:         host.launch "k" blocks %{{.*}} warps 8 cluster 2
// CHECK:         scf.for %point
// CHECK:         warp.rank
// CHECK:         scf.for %k
// CHECK:         scf.if
// CHECK-NEXT:    tile.store
func.func @product(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c256) {
    %zeros = tile.splat %zero : !tile.reg<128x256xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x256xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x256xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x256xf32>
      scf.yield %next : !tile.reg<128x256xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// Three row tiles cannot form pairs, and 192 rows take three warpgroups.
// CHECK-LABEL: @odd_count
// CHECK:         host.launch "k" blocks %{{.*}} warps 12 attributes
// CHECK-NOT:     scf.if
// CHECK:         func.return
func.func @odd_count(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c192 = arith.constant 192 : index
  %c576 = arith.constant 576 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%c576, %c4096) step (%c192, %c192) {
    %zeros = tile.splat %zero : !tile.reg<192x192xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<192x192xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<192x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x192xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<192x192xf32>
      scf.yield %next : !tile.reg<192x192xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// Without matmuls, each work tile gets its own block.
// CHECK-LABEL: @plain
// CHECK:         host.launch "k" blocks %c13{{.*}} warps 4
// CHECK-NOT:     scf.for
// CHECK:         func.return
func.func @plain(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c100 = arith.constant 100 : index
  tile.grid "k" (%i) to (%c100) step (%c8) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// When work grows along the grid, a block takes a long work tile and then a short one.
// CHECK-LABEL: @longest_first
// CHECK:         scf.for %point
// CHECK:         scf.for %point
// CHECK:         tile.elementwise select
func.func @longest_first(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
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
    %last, %o = scf.for %j = %c0 to %i step %c64 iter_args(%top = %low, %acc = %zeros) -> (!tile.reg<128x1xf32>, !tile.reg<128x64xf32>) {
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

// A trailing axis with only one work tile does not change that.
// CHECK-LABEL: @idle_last_axis
// CHECK:         scf.for %point
// CHECK:         scf.for %point
// CHECK:         tile.elementwise select
func.func @idle_last_axis(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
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
  tile.grid "k" (%i, %column) to (%length, %c64) step (%c128, %c64) {
    %rows = tile.load %q[%i, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %low = tile.splat %lowest : !tile.reg<128x1xf32>
    %zeros = tile.splat %zero : !tile.reg<128x64xf32>
    %last, %o = scf.for %j = %c0 to %i step %c64 iter_args(%top = %low, %acc = %zeros) -> (!tile.reg<128x1xf32>, !tile.reg<128x64xf32>) {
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

// An accumulator that does not fit in registers is refused.
// CHECK:         persist.mlir:{{.*}}: accumulators of 256x256 need 256 registers
func.func @too_large(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c256, %c256) {
    %zeros = tile.splat %zero : !tile.reg<256x256xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<256x256xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<256x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x256xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<256x256xf32>
      scf.yield %next : !tile.reg<256x256xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// The accumulator fits one warpgroup, but not beside the two tiles that outlive its matmul.
// CHECK-LABEL: @backs_off
// CHECK:         host.launch {{.*}} warps 8
// CHECK-NOT:     spill
func.func @backs_off(%x: !tile.view<?x?xbf16>, %y: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  tile.grid "k" (%i) to (%length) step (%c64) {
    %gates = tile.load %y[%i, %c0] axes [0, 1] : !tile.reg<64x256xf32>
    %early = tile.elementwise exp %gates : !tile.reg<64x256xf32>
    %other = tile.elementwise tanh %gates : !tile.reg<64x256xf32>
    %a = tile.load %x[%i, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %b = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x256xbf16>
    %t = tile.matmul %a, %b : !tile.reg<64x256xf32>
    %out = tile.elementwise fma %t, %early, %other : !tile.reg<64x256xf32>
    tile.store %out, %y[%i, %c0] axes [0, 1]
  }
  func.return
}

// -----

// CHECK-LABEL: @told_to_spill
// CHECK:         host.launch {{.*}} warps 4
// CHECK-SAME:    registers are likely to spill
func.func @told_to_spill(%x: !tile.view<?x?xbf16>, %y: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  tile.grid "k" (%i) to (%length) step (%c64) warps 4 {
    %gates = tile.load %y[%i, %c0] axes [0, 1] : !tile.reg<64x256xf32>
    %early = tile.elementwise exp %gates : !tile.reg<64x256xf32>
    %other = tile.elementwise tanh %gates : !tile.reg<64x256xf32>
    %a = tile.load %x[%i, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %b = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x256xbf16>
    %t = tile.matmul %a, %b : !tile.reg<64x256xf32>
    %out = tile.elementwise fma %t, %early, %other : !tile.reg<64x256xf32>
    tile.store %out, %y[%i, %c0] axes [0, 1]
  }
  func.return
}
