// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-stage-stores,async-schedule,async-insert-channels,async-split-roles,async-pipeline' | filecheck %s

// The five accumulators fit only one after another. The row streams through shared memory, and is read where it
// is used. Each piece of arithmetic follows a matmul that it does not need. The combining store has a role,
// which also takes the last store, in two chunks.
// CHECK-LABEL: @five_matmuls
// CHECK:         tile.alloc "results" : !tile.shared<64x128xf32
// CHECK:         warp.role "load" warps 3 registers 24 single
// CHECK:         tile.fetch %row
// CHECK:         warp.role "store" warps 1 registers 24 single
// CHECK:         channel.acquire {{.*}} as consumer
// CHECK:         async_copy.store {{.*}} combine add
// CHECK:         async_copy.wait stores pending 0
// CHECK-NEXT:    channel.release {{.*}} as consumer
// CHECK:         warp.role "compute" warps 8 registers 240
// CHECK-NOT:     async_copy
// CHECK:         %s = tile.matmul
// CHECK:         %t = tile.matmul
// CHECK:         tile.read {{.*}} : !tile.reg<1x64xf32
// CHECK:         %p = tile.elementwise exp
// CHECK:         %u = tile.matmul
// CHECK:         %r = tile.elementwise mul
// CHECK:         %part = tile.matmul
// CHECK:         %v = tile.matmul
// CHECK:         tile.write %part
// CHECK-NEXT:    channel.release {{.*}} as producer
// CHECK-NEXT:    channel.release {{.*}} as consumer
// CHECK:         tile.write {{.*}}
// CHECK:         tile.write {{.*}}
// CHECK-NOT:     async_copy
func.func @five_matmuls(%x_any: !tile.view<?x?xbf16>, %y_any: !tile.view<?x?xbf16>, %row_any: !tile.view<?xf32>, %sums_any: !tile.view<?x?xf32>, %out_any: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %step = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xbf16>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xbf16>
  %row = tile.assume %row_any unit 0 align 16 : !tile.view<?xf32>
  %sums = tile.assume %sums_any unit 1 align 16 : !tile.view<?x?xf32>
  %out = tile.assume %out_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%j) to (%length) step (%c128) {
    %a = tile.load %x[%j, %c0] axes [0, 1] : !tile.reg<128x128xbf16>
    %c = tile.load %y[%j, %c0] axes [0, 1] : !tile.reg<128x128xbf16>
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %u_end, %v_end = scf.for %i = %c0 to %length step %step iter_args(%u_old = %zeros, %v_old = %zeros) -> (!tile.reg<128x128xf32>, !tile.reg<128x128xf32>) {
      %b = tile.load %y[%i, %c0] axes [0, 1] : !tile.reg<64x128xbf16>
      %b_t = tile.transpose %b order [1, 0] : !tile.reg<128x64xbf16>
      %vector = tile.load %row[%i] axes [0] : !tile.reg<64xf32>
      %flat = tile.reshape %vector : !tile.reg<1x64xf32>
      %shift = tile.broadcast %flat : !tile.reg<128x64xf32>
      %s = tile.matmul %a, %b_t : !tile.reg<128x64xf32>
      %shifted = tile.elementwise sub %s, %shift : !tile.reg<128x64xf32>
      %p = tile.elementwise exp %shifted : !tile.reg<128x64xf32>
      %p_half = tile.convert %p : !tile.reg<128x64xbf16>
      %u = tile.matmul %p_half, %b plus %u_old : !tile.reg<128x128xf32>
      %t = tile.matmul %c, %b_t : !tile.reg<128x64xf32>
      %r = tile.elementwise mul %p, %t : !tile.reg<128x64xf32>
      %r_half = tile.convert %r : !tile.reg<128x64xbf16>
      %v = tile.matmul %r_half, %b plus %v_old : !tile.reg<128x128xf32>
      %r_t = tile.transpose %r_half order [1, 0] : !tile.reg<64x128xbf16>
      %part = tile.matmul %r_t, %a : !tile.reg<64x128xf32>
      tile.store %part, %sums[%i, %c0] axes [0, 1] combine add
      scf.yield %u, %v : !tile.reg<128x128xf32>, !tile.reg<128x128xf32>
    }
    %total = tile.elementwise add %u_end, %v_end : !tile.reg<128x128xf32>
    tile.store %total, %out[%j, %c0] axes [0, 1]
  }
  func.return
}

// -----

// With wider scores, %u does not fit beside both %p and %t, so it waits for %r. It then runs while %r goes to
// shared memory. A store that does not combine gets no role.
// CHECK-LABEL: @short_of_registers
// CHECK-NOT:     warp.role "store"
// CHECK:         warp.role "compute"
// CHECK:         %s = tile.matmul
// CHECK:         %t = tile.matmul
// CHECK:         %r = tile.elementwise mul
// CHECK:         %u = tile.matmul
// CHECK:         tile.write %r_half
// CHECK:         %part = tile.matmul
// CHECK:         %v = tile.matmul
// CHECK:         async_copy.store {{.*}} banded
func.func @short_of_registers(%x_any: !tile.view<?x?xbf16>, %y_any: !tile.view<?x?xbf16>, %row_any: !tile.view<?xf32>, %sums_any: !tile.view<?x?xf32>, %out_any: !tile.view<?x?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %step = arith.constant 128 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xbf16>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xbf16>
  %row = tile.assume %row_any unit 0 align 16 : !tile.view<?xf32>
  %sums = tile.assume %sums_any unit 1 align 16 : !tile.view<?x?xf32>
  %out = tile.assume %out_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%j) to (%length) step (%c128) {
    %a = tile.load %x[%j, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %c = tile.load %y[%j, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
    %zeros = tile.splat %zero : !tile.reg<128x64xf32>
    %u_end, %v_end = scf.for %i = %c0 to %length step %step iter_args(%u_old = %zeros, %v_old = %zeros) -> (!tile.reg<128x64xf32>, !tile.reg<128x64xf32>) {
      %b = tile.load %y[%i, %c0] axes [0, 1] : !tile.reg<128x64xbf16>
      %b_t = tile.transpose %b order [1, 0] : !tile.reg<64x128xbf16>
      %vector = tile.load %row[%i] axes [0] : !tile.reg<128xf32>
      %flat = tile.reshape %vector : !tile.reg<1x128xf32>
      %shift = tile.broadcast %flat : !tile.reg<128x128xf32>
      %s = tile.matmul %a, %b_t : !tile.reg<128x128xf32>
      %shifted = tile.elementwise sub %s, %shift : !tile.reg<128x128xf32>
      %p = tile.elementwise exp %shifted : !tile.reg<128x128xf32>
      %p_half = tile.convert %p : !tile.reg<128x128xbf16>
      %u = tile.matmul %p_half, %b plus %u_old : !tile.reg<128x64xf32>
      %t = tile.matmul %c, %b_t : !tile.reg<128x128xf32>
      %r = tile.elementwise mul %p, %t : !tile.reg<128x128xf32>
      %r_half = tile.convert %r : !tile.reg<128x128xbf16>
      %v = tile.matmul %r_half, %b plus %v_old : !tile.reg<128x64xf32>
      %r_t = tile.transpose %r_half order [1, 0] : !tile.reg<128x128xbf16>
      %part = tile.matmul %r_t, %a : !tile.reg<128x64xf32>
      tile.store %part, %sums[%i, %c0] axes [0, 1]
      scf.yield %u, %v : !tile.reg<128x64xf32>, !tile.reg<128x64xf32>
    }
    %total = tile.elementwise add %u_end, %v_end : !tile.reg<128x64xf32>
    tile.store %total, %out[%j, %c0] axes [0, 1]
  }
  func.return
}
