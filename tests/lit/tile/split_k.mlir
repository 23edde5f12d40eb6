// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-split-sums' | filecheck %s

// Four work tiles cannot fill the GPU, so the cost model splits their long K loop.
// CHECK-LABEL: @few_tiles
// CHECK:         host.alloc
// CHECK:         tile.grid "k" (%part, 
// CHECK:         tile.matmul
// CHECK:         tile.store {{.*}}, %parts[%part, 
// CHECK:         tile.grid "sum_k"
// CHECK:         tile.load %parts
// CHECK:         tile.reduce add
// CHECK:         tile.store {{.*}}, %c[
func.func @few_tiles(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c256 = arith.constant 256 : index
  %c32768 = arith.constant 32768 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%c256, %c256) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %c32768 step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// These work tiles are enough to fill the GPU.
// CHECK-LABEL: @many_tiles
// CHECK-NOT:     host.alloc
// CHECK:         func.return
func.func @many_tiles(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c4096 = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%c4096, %c4096) step (%c128, %c128) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %c4096 step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// The second kernel takes strips of rows, and loads all their partial results at once.
// CHECK-LABEL: @asked
// CHECK:         tile.load %parts{{.*}} : !tile.reg<4x8x128xf32>
func.func @asked(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c128) split 4 {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}

// -----

// A loop that does more than add to its accumulator cannot be split, so the override is refused.
// CHECK: split is 4, but no kernel begins with a loop that only adds to its variables
func.func @decaying(%a_any: !tile.view<?x?xbf16>, %b_any: !tile.view<?x?xbf16>, %c_any: !tile.view<?x?xf32>, %rows: index, %depth: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  %a = tile.assume %a_any unit 1 align 16 : !tile.view<?x?xbf16>
  %b = tile.assume %b_any unit 1 align 16 : !tile.view<?x?xbf16>
  %c = tile.assume %c_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i, %j) to (%rows, %rows) step (%c128, %c128) split 4 {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%i, %k] axes [0, 1] : !tile.reg<128x64xbf16>
      %y = tile.load %b[%k, %j] axes [0, 1] : !tile.reg<64x128xbf16>
      %less = tile.elementwise tanh %acc : !tile.reg<128x128xf32>
      %next = tile.matmul %x, %y plus %less : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%i, %j] axes [0, 1]
  }
  func.return
}
