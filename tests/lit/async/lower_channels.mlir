// RUN: warploom-opt %s --split-input-file -p 'tile-persist,tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-split-roles,async-pipeline,async-issue-products,async-lower-channels' | filecheck %s

// The blocks of a cluster share B. Cursors carry over from one work tile to the next, and the producer waits
// for the other blocks' last arrivals before it exits.
// CHECK-LABEL: @multicast
// CHECK:         mbarrier.init %full arrivals 1
// CHECK:         mbarrier.init %empty arrivals 16
// CHECK-NEXT:    mbarrier.fence
// CHECK:         scf.for %point{{.*}} iter_args(%slot{{.*}}, %parity
// CHECK:         mbarrier.wait %empty
// CHECK:         mbarrier.arrive %full{{.*}} per role expect 49152
// CHECK:         async_copy.load %a_map{{.*}}]{{$}}
// CHECK-COUNT-2: async_copy.load %b_map{{.*}} multicast
// CHECK:         mbarrier.wait %empty
// CHECK:         warp.role "compute"
// CHECK:         mbarrier.arrive %empty{{.*}} per warp everywhere
func.func @multicast(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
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

// A copy that TMA cannot do uses cp.async, with the proxy fence on the consumer's side.
// CHECK-LABEL: @in_pieces
// CHECK:         mbarrier.init %full arrivals 128
// CHECK:         mbarrier.init %empty arrivals 8
// CHECK-NEXT:    warp.sync role
// CHECK:         async_copy.fetch {{.*}} pieces 8
// CHECK:         async_copy.arrive %full
// CHECK:         mbarrier.wait %full
// CHECK-NEXT:    async_copy.fence
func.func @in_pieces(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 8 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 8 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 8 : !tile.view<?x?xf32>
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
