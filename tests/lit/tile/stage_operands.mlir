// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-persist,tile-stage-operands' | filecheck %s

// Loads are copied into swizzle atoms along their contiguous axis. The computed left operand stays in
// registers.
// CHECK-LABEL: @attention
// CHECK:         tile.alloc "q" managed : !tile.shared<128x64xbf16, panels 128 along 1>
// CHECK-NEXT:    tile.fetch
// CHECK:         scf.for %j
// CHECK:         tile.alloc "k" managed : !tile.shared<64x64xbf16, panels 128 along 0>
// CHECK-NOT:     tile.write
// CHECK:         tile.matmul %weights, %v
func.func @attention(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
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

// 176 columns are a whole number of swizzle atoms only if the atoms are 32 bytes wide.
// CHECK:         tile.shared<64x176xbf16, panels 32 along 1>
func.func @narrow_panels(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c176 = arith.constant 176 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %c4096) step (%c128, %c176) {
    %zeros = tile.splat %zero : !tile.reg<128x176xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x176xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x176xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x176xf32>
      scf.yield %next : !tile.reg<128x176xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// A copy rounds a loaded operand to tf32, and a computed one is rounded in registers.
// CHECK-LABEL: @rounds
// CHECK:         tile.fetch %b{{.*}} tf32
// CHECK:         tile.bitcast %doubled
// CHECK:         tile.matmul {{.*}} tf32 :
func.func @rounds(%a: !tile.view<64x32xf32>, %b_any: !tile.view<64x32xf32>, %c: !tile.view<64x64xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<64x32xf32>
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %y = tile.load %b[%c0, %c0] axes [1, 0] : !tile.reg<32x64xf32>
    %x = tile.load %a[%c0, %c0] axes [0, 1] : !tile.reg<64x32xf32>
    %doubled = tile.elementwise add %x, %x : !tile.reg<64x32xf32>
    %product = tile.matmul %doubled, %y tf32 rounds : !tile.reg<64x64xf32>
    tile.store %product, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}
