// RUN: warploom-opt %s --split-input-file -p 'tile-promote-sums' | filecheck %s

// The result of each 128 elements of K is added to the accumulator in f32.
// CHECK-LABEL: @deep
// CHECK:         tile.matmul %{{[a-z0-9_]+}}, %{{[a-z0-9_]+}} : !tile.reg<128x128xf32>
// CHECK-NEXT:    tile.elementwise add %acc
// CHECK-NEXT:    tile.matmul %{{[a-z0-9_]+}}, %{{[a-z0-9_]+}} : !tile.reg<128x128xf32>
// CHECK-NEXT:    tile.elementwise add
// CHECK-NEXT:    scf.yield
func.func @deep(%a: !tile.view<?x?xf8E4M3FN>, %c: !tile.view<?x?xf32>, %depth: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 256 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %step iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<128x256xf8E4M3FN>
      %y = tile.load %a[%c0, %k] axes [1, 0] : !tile.reg<256x128xf8E4M3FN>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// If the accumulator leaves registers for only half of the matmul's result, the matmul runs in two halves.
// CHECK-LABEL: @wide
// CHECK:         tile.matmul {{.*}} : !tile.reg<128x128xf32>
// CHECK-NEXT:    tile.elementwise add
// CHECK:         tile.matmul {{.*}} : !tile.reg<128x128xf32>
// CHECK-NEXT:    tile.elementwise add
// CHECK-NEXT:    tile.concat {{.*}} axis 1 : !tile.reg<128x256xf32>
func.func @wide(%a: !tile.view<?x?xf8E5M2>, %c: !tile.view<?x?xf32>, %depth: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 128 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %zeros = tile.splat %zero : !tile.reg<128x256xf32>
    %sum = scf.for %k = %c0 to %depth step %step iter_args(%acc = %zeros) -> (!tile.reg<128x256xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<128x128xf8E5M2>
      %y = tile.load %a[%c0, %k] axes [1, 0] : !tile.reg<128x256xf8E5M2>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x256xf32>
      scf.yield %next : !tile.reg<128x256xf32>
    }
    tile.store %sum, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Matmuls of 16-bit operands accumulate accurately, and are left alone.
// CHECK-LABEL: @half
// CHECK:         tile.matmul %x, %y plus %acc
func.func @half(%a: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %depth: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 256 : index
  %zero = arith.constant 0.0 : f32
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %sum = scf.for %k = %c0 to %depth step %step iter_args(%acc = %zeros) -> (!tile.reg<128x128xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<128x256xbf16>
      %y = tile.load %a[%c0, %k] axes [1, 0] : !tile.reg<256x128xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<128x128xf32>
      scf.yield %next : !tile.reg<128x128xf32>
    }
    tile.store %sum, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}
