// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-split-roles,async-pipeline,async-issue-products' | filecheck %s

// A stage is released once the MMA that read it is complete, and that release is the first op to need a wait.
// CHECK-LABEL: @lingering
// CHECK:         warp.role "compute"
// CHECK:         mma.fence
// CHECK-NEXT:    mma.wgmma
// CHECK-NEXT:    mma.commit
// CHECK-NOT:     mma.wait
// CHECK:         scf.for %k
// CHECK:         mma.commit
// CHECK-NEXT:    mma.wait pending 1
// CHECK-NEXT:    channel.release
// CHECK:         }
// CHECK-NEXT:    mma.wait pending 0
// CHECK-NEXT:    channel.release
// CHECK-NOT:     mma.wait
// CHECK:         func.return
func.func @lingering(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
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

// The softmax runs between the two waits.
// CHECK-LABEL: @woven
// CHECK:         warp.role "compute"
// CHECK:         scf.for %j
// CHECK:         warp.pass_turn
// CHECK-NEXT:    mma.wait pending 1
// CHECK:         tile.elementwise exp
// CHECK:         mma.wait pending 0
func.func @woven(%q_any: !tile.view<?x?xbf16>, %k_any: !tile.view<?x?xbf16>, %v_any: !tile.view<?x?xbf16>, %out_any: !tile.view<?x?xf32>, %length: index) {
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
